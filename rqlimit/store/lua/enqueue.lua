-- Enqueue jobs.
--
-- ARGV: sender, the sender's call number, the receipt's ttl in ms; then any number of runs of
--       header, options, count, id, payload, id, payload, ...
-- Reply: id, code, detail, ... for each job that was not enqueued under its own id (see intake.lua, placing.lua).
-- Twice: the sender's receipt has the call's number and its reply, so a repeat adds nothing.

local space = require("space")
local intake = require("intake")

local receipt_key, number, receipt_ttl = space.prefix .. "receipt:" .. ARGV[1], ARGV[2], ARGV[3]

local receipt = redis.call("GET", receipt_key)
local last_number, last_reply = string.match(receipt or "0 ", "^(%d+) (.*)$")
if tonumber(number) <= tonumber(last_number) then
  redis.call("PEXPIRE", receipt_key, receipt_ttl) -- a write, so that WAIT covers the first call's too
  return last_reply ~= "" and cjson.decode(last_reply) or {}
end
-- The first write is one that Redis refuses at maxmemory.
redis.call("SET", receipt_key, number .. " ", "PX", receipt_ttl)

local exceptions, at = {}, 4
while at <= #ARGV do
  local header, options, count = ARGV[at], ARGV[at + 1], tonumber(ARGV[at + 2])
  intake.add(header, options == "" and {} or cjson.decode(options), ARGV, at + 3, count, exceptions)
  at = at + 3 + 2 * count
end
if #exceptions > 0 then
  redis.call("APPEND", receipt_key, cjson.encode(exceptions))
end
space.commit()
return exceptions
