-- Change a counter, and wake those who wait for it.
--
-- ARGV: sender, the sender's call number, the receipt's ttl in ms, the counter, "add" or "set", the amount.
-- Reply: the new value as text, since Lua's numbers would round it; or nothing if it would pass 64 bits.
-- Twice: the sender's receipt has the call's number and its reply, so a repeat changes nothing.

local space = require("space")
local counters = require("counters")

local VALUES_KEPT = 1000
local receipt_key, number, receipt_ttl = space.prefix .. "receipt:" .. ARGV[1], ARGV[2], ARGV[3]
local name, action, amount = ARGV[4], ARGV[5], ARGV[6]
local key, before = counters.key("value", name), counters.value(name)

local last_number, last_reply = string.match(redis.call("GET", receipt_key) or "0 ", "^(%d+) (.*)$")
if tonumber(number) <= tonumber(last_number) then
  redis.call("PEXPIRE", receipt_key, receipt_ttl) -- a write, so that WAIT covers the first call's too
  return last_reply
end
if before ~= "0" then
  space.allow_when_full() -- Jobs that count down must be able to finish, or a full Redis could not drain.
end
redis.call("SET", receipt_key, number .. " ", "PX", receipt_ttl)

if action == "set" then
  redis.call("SET", key, amount)
elseif type(redis.pcall("INCRBY", key, amount)) ~= "number" then
  redis.call("DEL", receipt_key)
  return ""
end
local value = counters.value(name)
redis.call("APPEND", receipt_key, value)
if value == "0" then
  redis.call("DEL", key)
end
if value ~= before then
  counters.record("values", name, value, VALUES_KEPT)
  if value == "0" then
    counters.record("zeros", name, value, 1)
  end
end
space.commit()
return value
