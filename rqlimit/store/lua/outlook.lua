-- Whether queues have work that will get done without anyone stepping in. Writes nothing.
--
-- ARGV: worker, then queues.
-- Reply: 1 if a job is running, is to be retried, or waits for nothing but its turn. Jobs do not count while
--        they are scheduled for later, paused, too costly for their limit, or unknown to this worker.

local space = require("space")
local counts = require("counts")
local queues = require("queues")
local jobs = require("jobs")
local gates = require("gates")
local tree = require("tree")

local LANES_SAMPLED = 200

local function is_stuck(lane)
  local head = jobs.get(jobs.id_of(redis.call("ZRANGE", lane.key, 0, 0)[1]))
  for _, gate in ipairs(head and lane.path or {}) do
    if gates.shut_until(gate) == math.huge or (head.header.gates[gate.id] or 0) > gate.size then
      return true
    end
  end
  local task = string.match(lane.tree, "/(.*)")
  return task and redis.call("SISMEMBER", space.prefix .. "tasks:" .. ARGV[1], task) == 0
end

local function has_work(queue)
  if counts.get("running " .. queue) + counts.get("away " .. queue) > 0 then
    return true
  elseif queues.room(queue) <= 0 then
    return false
  elseif counts.get("retrying " .. queue) > 0 or space.due <= space.micros then
    return true
  end
  for _, id in ipairs(redis.call("ZRANDMEMBER", space.prefix .. "lanes:" .. queue, LANES_SAMPLED) or {}) do
    if not is_stuck(tree.lane(id)) then
      return true
    end
  end
  return false
end

for index = 2, #ARGV do
  if has_work(ARGV[index]) then
    return 1
  end
end
return 0
