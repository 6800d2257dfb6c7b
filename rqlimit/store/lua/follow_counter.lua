-- Read on in one of a counter's logs, or subscribe a reader to its next entry.
--
-- ARGV: reader, the counter, "values" or "zeros", the last entry read (empty to begin from now).
-- Reply: the last entry read, whether the reader is subscribed, and the values in the entries. With no entries,
--        the present value stands in for them.
-- Twice: harmless.

local space = require("space")
local counters = require("counters")

local PAGE = 250
local reader, name, log, cursor = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local key = counters.key(log, name)

if cursor == "" then
  local last = redis.call("XREVRANGE", key, "+", "-", "COUNT", 1)[1]
  return { last and last[1] or "0-0", 0, { counters.value(name) } }
end
local values = {}
for index, entry in ipairs(redis.call("XRANGE", key, "(" .. cursor, "+", "COUNT", PAGE)) do
  cursor, values[index] = entry[1], entry[2][2]
end
if #values > 0 then
  return { cursor, 0, values }
end
space.allow_when_full()
counters.subscribe(log, name, reader)
return { cursor, 1, { counters.value(name) } }
