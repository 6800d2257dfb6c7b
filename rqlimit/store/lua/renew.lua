-- Renew leases, and take back the jobs of leases that have run out.
--
-- ARGV: the longest silence, in ms, that the caller's own renewals would leave; then workers.
-- Reply: whether there is more to take back, and the workers whose lease is gone.
-- Twice: harmless.
--
-- If nobody has renewed for longer than that silence, then Redis was away, or its clock jumped, or there were
-- no workers. Every lease then gets its full length again before anything is taken from it.

local space = require("space")
local leases = require("leases")

local now, longest_silence = space.now, tonumber(ARGV[1])

local function length_of(worker)
  return cjson.decode(redis.call("HGET", leases.workers, worker)).lease
end

space.allow_when_full()
local heard = redis.call("HMGET", KEYS[1], "renewed", "steady")
local steady_since = now - tonumber(heard[1] or 0) <= longest_silence and tonumber(heard[2]) or now
redis.call("HSET", KEYS[1], "renewed", now, "steady", steady_since)

local lost = {}
for index = 2, #ARGV do
  local worker = ARGV[index]
  if redis.call("HEXISTS", leases.exchanges, worker) == 1 then
    redis.call("ZADD", leases.key, now + length_of(worker), worker)
  else
    lost[#lost + 1] = worker
  end
end

local has_more = 0
space.budget = 200
for _, worker in ipairs(redis.call("ZRANGEBYSCORE", leases.key, "-inf", now, "LIMIT", 0, 1000)) do
  if now - steady_since >= length_of(worker) and (space.budget <= 0 or not leases.revoke(worker, "lost")) then
    has_more = 1
    break
  end
end
space.commit()
return { has_more, lost }
