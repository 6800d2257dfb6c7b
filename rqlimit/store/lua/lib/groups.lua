-- Groups. A group closes, once, when it is sealed and has nothing pending.
--
-- Its state is {total, pending, succeeded, failed, cancelled, ttl, touched} and, where they apply, `sealed`,
-- `closed`, `stopped` (why it was cancelled), `cancel_on_error`, `final` (the job to enqueue at the close) and
-- `lean` (outcomes go to its stream alone). The n-th outcome is entry "0-n" of the stream "results:<group>".

local space = require("space")
local timers = require("timers")
local jobs = require("jobs")
local gates = require("gates")
local lanes = require("lanes")
local watchers = require("watchers")

local GROUPS = space.prefix .. "groups"
local TALLIES = { s = "succeeded", f = "failed", c = "cancelled" }
local cache, changed
local groups = {}

space.on_begin(function()
  cache, changed = {}, {}
end)

function groups.key(kind, id)
  return space.prefix .. kind .. ":" .. id
end

function groups.get(id)
  if cache[id] == nil then
    local text = redis.call("HGET", GROUPS, id)
    cache[id] = text and cjson.decode(text) or false
  end
  return cache[id]
end

-- Note a change, which also puts off the group's expiry.
function groups.save(id, group)
  group.touched = space.now
  cache[id], changed[id] = group, true
end

function groups.announce(id)
  watchers.publish(watchers.stream_topic("results:" .. id), "")
end

function groups.close(id, group)
  group.closed = true
  gates.save_limit("~" .. id, {})
  redis.call("ZREM", space.prefix .. "open-groups", id)
  local final = group.final and jobs.get(group.final)
  if final and final.header.after then
    jobs.save(final, { after = false })
    lanes.add(final, space.take_places(1))
  end
  groups.announce(id)
end

function groups.close_if_done(id, group)
  if group.sealed and group.pending == 0 and not group.closed then
    groups.close(id, group)
  end
end

-- Start no more of a group's jobs from this moment, and have a sweep cancel them.
function groups.stop(id, group, reason)
  if not group.stopped and not group.closed then
    group.stopped = reason
    gates.save_limit("~" .. id, { declared = { size = 0 } })
    timers.sweep("stop " .. id)
  end
end

function groups.join(id, job_ids)
  local group = groups.get(id)
  group.total, group.pending = group.total + #job_ids, group.pending + #job_ids
  space.bulk("SADD", groups.key("pending", id), job_ids)
  groups.save(id, group)
end

-- Record a member's outcome. Returns whether the group's stream is the only place that keeps it.
function groups.record(id, job_id, outcome)
  local group, code = groups.get(id), string.sub(outcome, 1, 1)
  if not group or redis.call("SREM", groups.key("pending", id), job_id) == 0 then
    return false
  end
  group.pending, group[TALLIES[code]] = group.pending - 1, group[TALLIES[code]] + 1
  local entry = string.format("0-%d", group.total - group.pending)
  redis.call("XADD", groups.key("results", id), entry, job_id, outcome)
  if not group.lean then
    redis.call("HSET", groups.key("members", id), job_id, entry)
  end
  if code == "f" and group.cancel_on_error then
    groups.stop(id, group, "job " .. job_id .. " of its group failed")
  end
  groups.save(id, group)
  groups.close_if_done(id, group)
  return group.lean
end

-- A member's outcome, for as long as its group lives.
function groups.outcome(id, job_id)
  local entry = redis.call("HGET", groups.key("members", id), job_id)
  return entry and redis.call("XRANGE", groups.key("results", id), entry, entry)[1][2][2]
end

function groups.delete(id)
  cache[id], changed[id] = false, nil
  redis.call("HDEL", GROUPS, id)
  redis.call("UNLINK", groups.key("results", id), groups.key("members", id), groups.key("unique", id))
  timers.clear("group " .. id)
  groups.announce(id)
end

space.on_commit("groups", function()
  for id in pairs(changed) do
    redis.call("HSET", GROUPS, id, cjson.encode(cache[id]))
    groups.announce(id)
  end
end)

return groups
