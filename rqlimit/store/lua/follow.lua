-- Subscribe a reader to the next entry of a group's results or a job's updates, unless there is one already.
--
-- ARGV: reader, "results" or "updates", the group's or the job's id, the last entry read.
-- Reply: "more" if there are entries to read; else for a group its state ("" if it is gone), and for a job
--        "live" or "".
-- Twice: harmless.

local space = require("space")
local watchers = require("watchers")

local reader, kind, id, cursor = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local stream = kind .. ":" .. id

if #redis.call("XRANGE", space.prefix .. stream, "(" .. cursor, "+", "COUNT", 1) > 0 then
  return "more"
end
local state, is_live
if kind == "results" then
  state = redis.call("HGET", space.prefix .. "groups", id)
  is_live = state and not cjson.decode(state).closed
else
  is_live = redis.call("HEXISTS", space.prefix .. "jobs", id) == 1
    and redis.call("EXISTS", space.prefix .. "outcome:" .. id) == 0
  state = is_live and "live"
end
if is_live then
  space.allow_when_full()
  if kind == "results" then
    watchers.subscribe(watchers.stream_topic(stream), reader)
  else
    watchers.follow_updates(id, reader)
  end
end
return state or ""
