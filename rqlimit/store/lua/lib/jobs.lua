-- Job records: a header (see headers.lua), a newline, and the arguments, which Lua never opens.
--
-- Here a job is {id, header, text, payload}, where `text` is the header's line.

local space = require("space")
local headers = require("headers")

local JOBS = space.prefix .. "jobs"
local PAYLOADS = space.prefix .. "payloads"
local KEPT = space.prefix .. "kept"
local NONE = {}
local UNKNOWN_SIZE = 29 -- as `big`: all that a Redis value can be
local TICKET_MARK, TICKET_LENGTH = 1, 15
local byte, find, sub = string.byte, string.find, string.sub

local known -- by id; false for a job that is gone
local changed, deleted -- ids to write
local jobs = { key = JOBS, payloads_key = PAYLOADS }

space.on_begin(function()
  known, changed, deleted = {}, {}, {}
end)

-- A record's header, the header's text, and the length of its first line. No header if it is missing or corrupt.
function jobs.header_of(record)
  local newline = record and find(record, "\n", 1, true)
  if newline then
    local header, text = headers.read(sub(record, 1, newline))
    return header, text, newline
  end
end

-- Nil if the record is missing or corrupt.
function jobs.parse(id, record)
  local header, text, length = jobs.header_of(record)
  return header and { id = id, header = header, text = text, payload = sub(record, length + 1) }
end

function jobs.get(id)
  if known[id] == nil then
    known[id] = jobs.parse(id, redis.call("HGET", JOBS, id)) or false
  end
  return known[id]
end

-- A corrupt record counts: its job has its place in line, and what it kept, until it has been failed.
function jobs.exists(id)
  return known[id] or redis.call("HEXISTS", JOBS, id) == 1
end

-- Change header fields in memory. `false` removes one.
function jobs.edit(job, changes)
  local fields = {}
  for name, value in pairs(job.header) do
    fields[name] = value
  end
  for name, value in pairs(changes) do
    fields[name] = (type(value) ~= "table" or next(value) ~= nil) and value or nil
  end
  job.text, job.header = headers.make(fields)
  return job
end

-- A job whose record cannot be read, rebuilt from what its surroundings say, so that it can be failed.
function jobs.salvage(id, fields)
  fields.task, fields.big = "unknown", redis.call("HEXISTS", PAYLOADS, id) == 1 and UNKNOWN_SIZE
  fields.kept = cjson.decode(redis.call("HGET", KEPT, id) or "{}")
  return jobs.edit({ id = id, header = NONE, payload = "" }, fields)
end

-- The ordered gates that a job keeps between runs are noted apart too, or a corrupt record would keep them for ever.
function jobs.note_kept(id, kept)
  if next(kept) then
    redis.call("HSET", KEPT, id, cjson.encode(kept))
  else
    redis.call("HDEL", KEPT, id)
  end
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

-- jobs.delete for ids[first..last], which have this header and no errors. Flush before reading again.
function jobs.delete_plain(header, ids, first, last)
  if header.big then
    redis.call("HDEL", PAYLOADS, unpack(ids, first, last))
  end
  local count = #deleted - first + 1
  for index = first, last do
    deleted[count + index] = ids[index]
  end
end

-- Sorted sets break ties by member. Jobs given the same `at=` would tie, so each has a ticket before its id.
function jobs.ticket(place)
  return string.format("%c%014x", TICKET_MARK, place)
end

function jobs.entry(job)
  return (job.header.ticket or "") .. job.id
end

function jobs.id_of(entry)
  return byte(entry) == TICKET_MARK and sub(entry, TICKET_LENGTH + 1) or entry
end

function jobs.flush()
  if not (changed[1] or deleted[1]) then
    return
  end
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

return jobs
