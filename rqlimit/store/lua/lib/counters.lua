-- Counters. A counter at zero has no value stored, and all else about a counter expires.
--
-- Each has two logs, which are streams: "values" has its latest values, and "zeros" its latest arrival at zero.
-- A waiter reads on from its place in one, so a value that lasts only a moment is still seen.

local space = require("space")
local watchers = require("watchers")

local LOG_TTL_MS = 3600000
local WAITERS_TTL_MS = 120000 -- Readers make their waiters look again sooner than this.
local counters = {}

function counters.key(part, name)
  return space.prefix .. "counter-" .. part .. ":" .. name
end

function counters.value(name)
  return redis.call("GET", counters.key("value", name)) or "0"
end

-- Subscriptions wait here rather than with the watchers, where they would stay if the counter never changed.
function counters.subscribe(log, name, reader)
  local key = counters.key(log .. "-waiters", name)
  redis.call("SADD", key, reader)
  redis.call("PEXPIRE", key, WAITERS_TTL_MS)
end

function counters.record(log, name, value, kept)
  local key, waiters = counters.key(log, name), counters.key(log .. "-waiters", name)
  redis.call("XADD", key, "MAXLEN", kept, "*", "", value)
  redis.call("PEXPIRE", key, LOG_TTL_MS)
  local topic = watchers.stream_topic("counter-" .. log .. ":" .. name)
  for _, reader in ipairs(redis.call("SMEMBERS", waiters)) do
    watchers.subscribe(topic, reader)
    watchers.publish(topic, "")
  end
  redis.call("DEL", waiters)
end

return counters
