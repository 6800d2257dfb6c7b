-- Some totals, and every claim that should account for them, at one instant. Writes nothing.
--
-- ARGV: the names of totals in "counts".
-- Reply: the totals, and each worker's claims; or {} if there are too many to read in one go.

local space = require("space")
local claims = require("claims")

local MOST_WORKERS, MOST_CLAIMS = 1000, 5000
local workers = redis.call("ZRANGE", space.prefix .. "leases", 0, MOST_WORKERS)
local held, count = {}, 0
for index, worker in ipairs(workers) do
  count = count + redis.call("HLEN", claims.key(worker))
  if index > MOST_WORKERS or count > MOST_CLAIMS then
    return {}
  end
  held[index] = redis.call("HVALS", claims.key(worker))
end
return { space.bulk("HMGET", space.prefix .. "counts", ARGV), held }
