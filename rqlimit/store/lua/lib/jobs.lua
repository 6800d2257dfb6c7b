-- Job records: a header of JSON, a newline, and the arguments, which Lua never opens.
--
-- Here a job is {id, header, text, payload}, where `text` is the header as stored. Jobs with the same text
-- share one header table, so change a header only through jobs.edit. store/header.py explains each field.

local space = require("space")

local JOBS = space.prefix .. "jobs"
local PAYLOADS = space.prefix .. "payloads"
local NONE = {}
local DEFAULTS = {
  __index = { queue = "default", priority = 0, attempt = 0, result_ttl = 3600000, gates = NONE, kept = NONE },
}
local TICKET_MARK, TICKET_LENGTH = 1, 15
local byte, find, sub = string.byte, string.find, string.sub

local headers = {} -- by text
local known = {} -- by id; false for a job that is gone
local changed, deleted = {}, {} -- ids to write
local jobs = { key = JOBS }

-- The fields that scripts compute with. One of another type would abort a script halfway, at every try.
local TYPES = {
  task = "string", queue = "string", fair = "string", group = "string", ticket = "string", unique = "string",
  merge = "string", gates = "table", kept = "table", took = "table", batch = "table",
  priority = "number", attempt = "number", result_ttl = "number", failed_ttl = "number", merged_at = "number",
  lapses = "number", crashes = "number", losses = "number",
}

local function are_costs(costs)
  for gate, cost in pairs(costs) do
    if type(gate) ~= "string" or type(cost) ~= "number" then
      return false
    end
  end
  return true
end

local function is_sound(header)
  for name, value in pairs(header) do
    if TYPES[name] and type(value) ~= TYPES[name] then
      return false
    end
  end
  local batch = header.batch
  return header.task and are_costs(header.gates) and are_costs(header.kept)
    and (not batch or type(batch.size) == "number" and type(batch.wait) == "number")
end

-- Nil if the text is not a header.
function jobs.header(text)
  local header = headers[text]
  if not header then
    local decoded, value = pcall(cjson.decode, text)
    header = decoded and type(value) == "table" and is_sound(setmetatable(value, DEFAULTS)) and value or nil
    headers[text] = header
  end
  return header
end

-- Nil if the record is missing or corrupt.
function jobs.parse(id, record)
  local newline = record and find(record, "\n", 1, true)
  local text = newline and sub(record, 1, newline)
  local header = text and (headers[text] or jobs.header(text))
  return header and {
    id = id, header = header, text = text, payload = sub(record, newline + 1),
    worker = nil, grant = nil, -- Room for claims.lua. A table that grows is built again.
  } or nil
end

-- jobs.delete for ids[first..last], which have no large arguments and no errors. Flush before reading again.
function jobs.delete_plain(ids, first, last)
  local count = #deleted - first + 1
  for index = first, last do
    deleted[count + index] = ids[index]
  end
end

function jobs.id_of(entry)
  return byte(entry) == TICKET_MARK and sub(entry, TICKET_LENGTH + 1) or entry
end

function jobs.flush()
  local saved = {}
  for index = 1, #changed do
    local id = changed[index]
    local job = known[id]
    if job then
      saved[#saved + 1] = id
      saved[#saved + 1] = job.text .. job.payload
    else
      deleted[#deleted + 1] = id
    end
  end
  space.bulk("HSET", JOBS, saved)
  space.bulk("HDEL", JOBS, deleted)
  changed, deleted = {}, {}
end

space.on_commit("jobs", jobs.flush)

-- Loaded on demand (see scripts.py): a job with no limits or options needs nothing below.

function jobs.get(id)
  if known[id] == nil then
    known[id] = jobs.parse(id, redis.call("HGET", JOBS, id)) or false
  end
  return known[id]
end

-- Change header fields in memory. `false` removes one.
function jobs.edit(job, changes)
  local header = {}
  for name, value in pairs(job.header) do
    header[name] = value
  end
  for name, value in pairs(changes) do
    header[name] = (type(value) ~= "table" or next(value) ~= nil) and value or nil
  end
  job.text = cjson.encode(header) .. "\n"
  job.header = setmetatable(header, DEFAULTS)
  return job
end

-- A job whose record cannot be read, rebuilt from what its surroundings say, so that it can be failed.
function jobs.salvage(id, fields)
  fields.task, fields.big = "unknown", redis.call("HEXISTS", PAYLOADS, id) == 1
  return jobs.edit({ id = id, header = NONE, payload = "" }, fields)
end

function jobs.save(job, changes)
  if changes then
    jobs.edit(job, changes)
  end
  -- A job read from its claim comes without its arguments.
  job.payload = job.payload or (jobs.get(job.id) or NONE).payload or ""
  known[job.id], changed[#changed + 1] = job, job.id
end

-- Large arguments are kept apart, and workers fetch them outside any script.
function jobs.set_payload(job, payload)
  if job.header.big then
    redis.call("HSET", PAYLOADS, job.id, payload)
  end
  job.payload = job.header.big and "" or payload
end

function jobs.delete(job)
  local id = job.id
  known[id], changed[#changed + 1] = false, id
  if job.header.big then
    redis.call("HDEL", PAYLOADS, id)
  end
  if job.header.errors then
    redis.call("DEL", space.prefix .. "errors:" .. id)
  end
end

-- Sorted sets break ties by member. Jobs given the same `at=` would tie, so each has a ticket before its id.
function jobs.ticket(place)
  return string.format("%c%014x", TICKET_MARK, place)
end

function jobs.entry(job)
  return (job.header.ticket or "") .. job.id
end

return jobs
