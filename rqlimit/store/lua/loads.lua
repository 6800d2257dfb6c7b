-- How much waits in each queue, and for how long. Writes nothing.
--
-- ARGV: queues.
-- Reply: for each queue {jobs queued, the oldest's wait in ms, jobs unfinished in any state}.

local space = require("space")
local counts = require("counts")

local replies = {}
for index, queue in ipairs(ARGV) do
  local oldest = redis.call("ZRANGE", space.prefix .. "lanes:" .. queue, 0, 0, "WITHSCORES")[2]
  local unfinished = 0
  for state in string.gmatch("scheduled retrying queued stray running riding away", "%S+") do
    unfinished = unfinished + counts.get(state .. " " .. queue)
  end
  replies[index] = {
    counts.get("queued " .. queue) + counts.get("stray " .. queue),
    oldest and math.max(0, (space.micros - oldest) / 1000) or 0,
    unfinished,
  }
end
return replies
