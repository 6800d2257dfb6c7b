-- Things to do later, each named "<kind> <subject>". chores.lua does them.

local space = require("space")

local timers = { key = space.prefix .. "timers" }

function timers.set(name, at)
  redis.call("ZADD", timers.key, at, name)
  space.expect(at * 1000)
end

function timers.get(name)
  return tonumber(redis.call("ZSCORE", timers.key, name))
end

function timers.clear(name)
  redis.call("ZREM", timers.key, name)
end

-- Begin a sweep, which works through a set of any size a step at a time, or begin it again.
function timers.sweep(name)
  redis.call("HDEL", space.prefix .. "cursors", name)
  timers.set(name, space.now)
end

return timers
