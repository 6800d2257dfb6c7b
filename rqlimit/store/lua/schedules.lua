-- Read schedules. Writes nothing.
--
-- ARGV: tasks.
-- Reply: for each that has a schedule, {its task, its record, its standing}. That is "served" while a worker
--        declares it, "dropped" if instead a worker has the task without it, and otherwise "unserved".

local space = require("space")
local schedules = require("schedules")

local LEASES = space.prefix .. "leases"
local WORKERS_SAMPLED = 50
local workers = redis.call("ZREVRANGEBYSCORE", LEASES, "+inf", space.now, "LIMIT", 0, WORKERS_SAMPLED)

local function standing(task)
  if schedules.governor(task) and #workers > 0 then -- With no worker left, nobody ends the last leases.
    return "served"
  end
  for _, worker in ipairs(workers) do
    if redis.call("SISMEMBER", space.prefix .. "tasks:" .. worker, task) == 1 then
      return "dropped"
    end
  end
  return "unserved"
end

local replies = {}
for _, task in ipairs(ARGV) do
  local record = schedules.get(task)
  if record then
    replies[#replies + 1] = { task, cjson.encode(record), standing(task) }
  end
end
return replies
