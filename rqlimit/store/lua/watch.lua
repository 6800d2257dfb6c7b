-- Return each job's outcome, or subscribe a reader to it, in one step.
--
-- ARGV: reader, then id, group, id, group, ... where the group may be empty.
-- Reply: for each job its outcome; 0 if it is subscribed; or -1 if there is no such job. The reply stops
--        short once it is large.
-- Twice: harmless.

local space = require("space")
local jobs = require("jobs")
local groups = require("groups")
local watchers = require("watchers")

local MOST_BYTES = 2 ^ 21
local reader, replies, bytes = ARGV[1], {}, 0

space.allow_when_full()
for index = 2, #ARGV, 2 do
  local id, group = ARGV[index], ARGV[index + 1]
  local reply = redis.call("GET", space.prefix .. "outcome:" .. id)
  if not reply and jobs.exists(id) then
    watchers.subscribe(id, reader)
    reply = 0
  end
  replies[#replies + 1] = reply or group ~= "" and groups.outcome(group, id) or -1
  bytes = bytes + #tostring(replies[#replies])
  if bytes > MOST_BYTES then
    break
  end
end
return replies
