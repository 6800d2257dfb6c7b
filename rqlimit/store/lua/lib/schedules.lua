-- Schedules, by task. A record has:
--   version, description, kin   as the governing worker declared them (see store/schedules.py)
--   through                     every tick up to this moment has been dealt with
--   next                        the first tick after that. Only workers can work it out.
--   job                         the id of the latest job
-- These times are milliseconds on Redis's wall clock.
--
-- A schedule's *holders* are the workers that declare it, each as "<worker> <version>". The one that started
-- last governs for as long as it has its lease, so the schedule follows both a deploy and its rollback.

local space = require("space")

local SCHEDULES = space.prefix .. "schedules"
local MOST_HOLDERS_TRIED = 100
local schedules = {}

space.on_begin(function()
  schedules.now = math.floor((space.micros - space.offset_micros) / 1000)
end)

local function holders_key(task)
  return space.prefix .. "holders:" .. task
end

local function has_lease(holder)
  return redis.call("HEXISTS", space.prefix .. "exchanges", string.match(holder, "^%S+")) == 1
end

function schedules.get(task)
  local text = redis.call("HGET", SCHEDULES, task)
  return text and cjson.decode(text)
end

function schedules.save(task, record)
  redis.call("HSET", SCHEDULES, task, cjson.encode(record))
end

function schedules.delete(task)
  redis.call("HDEL", SCHEDULES, task)
  redis.call("DEL", holders_key(task))
end

-- Add a holder. Each call also forgets up to two that have gone, so they go faster than they come.
function schedules.hold(task, worker, started, version)
  local key = holders_key(task)
  redis.call("ZADD", key, started, worker .. " " .. version)
  for _, holder in ipairs(redis.call("ZRANDMEMBER", key, 2)) do
    if not has_lease(holder) then
      redis.call("ZREM", key, holder)
    end
  end
end

-- The governing worker and its version, if there is one. With `prunes`, forgets the later ones that have gone.
function schedules.governor(task, prunes)
  local key = holders_key(task)
  for rank = 0, MOST_HOLDERS_TRIED - 1 do
    local holder = redis.call("ZREVRANGE", key, prunes and 0 or rank, prunes and 0 or rank)[1]
    if not holder then
      return
    elseif has_lease(holder) then
      return string.match(holder, "^(%S+) (%S+)$")
    elseif prunes then
      redis.call("ZREM", key, holder)
    end
  end
end

function schedules.has_holders(task)
  return redis.call("EXISTS", holders_key(task)) == 1
end

return schedules
