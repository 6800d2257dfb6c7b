-- Read a bounded number of jobs from lanes, schedules or lists of failures. Writes nothing.
--
-- ARGV: "up" or "down" the scores; the highest score to read; the score and entry after which to go on in the
--       first sorted set (or two empty strings); then sorted sets.
-- Reply: how many of the sets were read to their end, and rows of {entry, id, score, header, error type, message}.

local jobs = require("jobs")
local outcomes = require("outcomes")

local MOST_ROWS, MOST_BYTES, MESSAGE_BYTES = 250, 2 ^ 18, 500
local is_up, highest, last_score, last_entry = ARGV[1] == "up", ARGV[2], ARGV[3], ARGV[4]
local rows, bytes = {}, 0

-- Byte by byte, as Redis breaks ties. Lua's `<` follows the server's locale.
local function precedes(a, b)
  for index = 1, math.min(#a, #b) do
    if string.byte(a, index) ~= string.byte(b, index) then
      return string.byte(a, index) < string.byte(b, index)
    end
  end
  return #a < #b
end

-- How many entries come before the last one read, which may be gone by now, and whether it is still there.
local function locate(key)
  local low, high = redis.call("ZCOUNT", key, "-inf", "(" .. last_score), redis.call("ZCOUNT", key, "-inf", last_score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if precedes(redis.call("ZRANGE", key, middle, middle)[1], last_entry) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low, tonumber(redis.call("ZSCORE", key, last_entry)) == tonumber(last_score)
end

local function error_of(id)
  local outcome = redis.call("GET", outcomes.prefix .. id) or ""
  local decoded, report = pcall(cjson.decode, string.sub(outcome, (string.find(outcome, "\n", 1, true) or 0) + 1))
  bytes = bytes + #outcome
  if decoded and type(report) == "table" then
    return tostring(report.type_name), string.sub(tostring(report.message), 1, MESSAGE_BYTES)
  end
  return "", ""
end

-- Returns whether that was the rest of the set.
local function read(key, goes_on)
  local first, room = 0, MOST_ROWS - #rows
  if goes_on then
    local before, is_there = locate(key)
    first = is_up and before + (is_there and 1 or 0) or redis.call("ZCARD", key) - before
  end
  local page = redis.call(is_up and "ZRANGE" or "ZREVRANGE", key, first, first + room - 1, "WITHSCORES")
  for index = 1, #page, 2 do
    if highest ~= "" and tonumber(page[index + 1]) > tonumber(highest) then
      return true
    end
    local id = jobs.id_of(page[index])
    local row = { page[index], id, page[index + 1], (jobs.get(id) or { text = "" }).text }
    if not is_up then
      row[5], row[6] = error_of(id)
    end
    rows[#rows + 1] = row
    if #rows == MOST_ROWS or bytes > MOST_BYTES then
      return false
    end
  end
  return true
end

local finished = 0
while ARGV[5 + finished] and read(ARGV[5 + finished], finished == 0 and last_score ~= "") do
  finished = finished + 1
end
return { finished, rows }
