-- A job's header: a line of JSON, whose fields store/header.py explains.
--
-- Jobs with the same text share one table, also between calls, so never change one: see jobs.edit.
--
-- A header is most of a small job's record. So one that many jobs will share is *numbered*, and their records
-- begin with the number instead. "headers" maps each way, for good, and therefore has a fixed size.

local space = require("space")

local HEADERS = space.prefix .. "headers"
local MOST_NUMBERED = 1000
local OPENING_BRACE = 123
local NONE = {}
local DEFAULTS = {
  __index = { queue = "default", priority = 0, attempt = 0, result_ttl = 3600000, gates = NONE, kept = NONE },
}
-- The fields that scripts compute with. One of another type would abort a script halfway, at every try.
local TYPES = {
  task = "string", queue = "string", fair = "string", group = "string", ticket = "string", unique = "string",
  merge = "string", gates = "table", kept = "table", took = "table", batch = "table",
  priority = "number", attempt = "number", result_ttl = "number", failed_ttl = "number", merged_at = "number",
  lapses = "number", crashes = "number", losses = "number",
}

local byte = string.byte
local by_text, by_number = {}, nil
local headers = {}

space.on_begin(function()
  by_number = {}
end)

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

local function decode(text)
  local is_json, header = pcall(cjson.decode, text)
  if is_json and type(header) == "table" and is_sound(setmetatable(header, DEFAULTS)) then
    return space.remember(by_text, text, header)
  end
end

-- The header and its text, given that text or its number. No header if the line is neither.
function headers.read(line)
  local header = by_text[line]
  if header then
    return header, line
  elseif byte(line) ~= OPENING_BRACE then
    by_number[line] = by_number[line] or redis.call("HGET", HEADERS, line) or ""
    line = by_number[line]
  end
  return by_text[line] or decode(line), line
end

-- The text of a header with these fields, and the header.
function headers.make(fields)
  return cjson.encode(fields) .. "\n", setmetatable(fields, DEFAULTS)
end

-- What the records of new jobs with this header begin with.
function headers.abbreviate(header, text)
  if header.gates ~= NONE or header.fair or header.trace then -- These vary without end.
    return text
  end
  local number = redis.call("HGET", HEADERS, text)
  if not number then
    local count = redis.call("HLEN", HEADERS) / 2
    if count >= MOST_NUMBERED then
      return text
    end
    number = count .. "\n"
    redis.call("HSET", HEADERS, text, number, number, text)
  end
  return number
end

return headers
