-- Add a worker's statistics to the present slot of time, and its counts to the running totals.
--
-- ARGV: worker, the number of this batch, a slot's length in ms, how many slots are kept, how many of the fields
--       are counts; then field, amount, ... with the counts first.
-- Twice: the slot that took a batch has its number, so a repeat changes nothing.

local space = require("space")

local TOTALS, TOTALS_MS = space.prefix .. "stats:totals", 3600000
local receipt, number = "~" .. ARGV[1], tonumber(ARGV[2])
local slot_ms, slots, count_fields = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local present = math.floor(space.now / slot_ms)

local function key_of(slot)
  return space.prefix .. "stats:" .. space.digits(slot)
end

for slot = present - slots + 1, present do
  if tonumber(redis.call("HGET", key_of(slot), receipt) or 0) >= number then
    return
  end
end

local key = key_of(present)
space.allow_when_full()
redis.call("HSET", key, receipt, ARGV[2])
redis.call("HSETNX", key, "~", space.digits(space.now))
for index = 6, #ARGV, 2 do
  redis.call("HINCRBY", key, ARGV[index], ARGV[index + 1])
  if index < 6 + 2 * count_fields then
    redis.call("HINCRBY", TOTALS, ARGV[index], ARGV[index + 1])
  end
end
redis.call("PEXPIRE", key, space.digits((present + slots) * slot_ms - space.now))
redis.call("PEXPIRE", TOTALS, TOTALS_MS)
space.commit()
