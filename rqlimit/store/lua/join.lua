-- A worker takes out a lease and says which tasks it knows.
--
-- ARGV: worker, its description as JSON (with `lease`, in ms), then task names.
-- Twice: the lease is extended, and nothing else changes.

local space = require("space")

local worker, description = ARGV[1], cjson.decode(ARGV[2])

space.allow_when_full()
description.started = space.now
redis.call("HSETNX", space.prefix .. "exchanges", worker, 0)
redis.call("HSETNX", space.prefix .. "workers", worker, cjson.encode(description))
redis.call("ZADD", space.prefix .. "leases", space.now + description.lease, worker)
-- Redis keeps a small hash as a list, where claiming 100 jobs takes quadratic time. One long value prevents it.
redis.call("HSET", space.prefix .. "claims:" .. worker, "", string.rep(".", 100))
for index = 3, #ARGV do
  redis.call("SADD", space.prefix .. "tasks:" .. worker, ARGV[index])
end
space.commit()
