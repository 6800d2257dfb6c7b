-- What time brings: scheduled jobs that come due, timers, and sweeps. Any worker's exchange does a bounded
-- share, so there is no leader.

local space = require("space")
local timers = require("timers")
local jobs = require("jobs")
local gates = require("gates")
local tree = require("tree")
local lanes = require("lanes")
local waiting = require("waiting")
local groups = require("groups")
local outcomes = require("outcomes")
local claims = require("claims")

local TIMERS_AT_ONCE, PROMOTIONS_AT_ONCE, SWEEP_STEP = 150, 250, 50
local CURSORS = space.prefix .. "cursors"
local chores = {}

-- One step of a sweep over a set or a sorted set. It comes back until it has seen every member.
local function sweep(name, command, key, visit)
  local page = redis.call(command, key, redis.call("HGET", CURSORS, name) or "0", "COUNT", SWEEP_STEP)
  for index = 1, #page[2], command == "ZSCAN" and 2 or 1 do
    space.budget = space.budget - 1
    visit(page[2][index])
  end
  if page[1] == "0" then
    redis.call("HDEL", CURSORS, name)
  else
    redis.call("HSET", CURSORS, name, page[1])
    timers.set(name, space.now)
  end
end

-- A gate's size or pause has changed.
function chores.reopen(gate)
  gates.drop_hold(gate)
  if gate.state.oversize then
    gate.state.oversize = nil
    timers.sweep("oversize " .. gate.id)
  end
end

local on = {}

function on.gate(id)
  local gate = gates.get(id)
  gate.state.timer = nil
  gates.open(gate)
end

function on.resize(limit, name)
  sweep(name, "ZSCAN", space.prefix .. "backlog:" .. limit, function(id)
    chores.reopen(gates.get(id))
  end)
end

function on.oversize(gate, name)
  local key = space.prefix .. "oversize:" .. gate
  sweep(name, "SSCAN", key, function(lane)
    redis.call("SREM", key, lane)
    lanes.refile(tree.lane(lane))
  end)
end

function on.aging(queue, name)
  sweep(name, "ZSCAN", space.prefix .. "lanes:" .. queue, function(lane)
    lanes.refile(tree.lane(lane), true)
  end)
end

function on.lane(id)
  lanes.refile(tree.lane(id))
end

function on.expire(id)
  local job = jobs.get(id)
  if job and not job.header.ran then
    claims.cancel(job, "expired before it could start", true)
  end
end

function on.stray(id)
  local job = jobs.get(id)
  if job and job.header.stray and waiting.take(job) then
    outcomes.fail(job, "UnknownTask", "For a day, no worker that knows its task has started it.")
  end
end

function on.forget(id)
  local job = jobs.get(id) or outcomes.salvage_failed(id)
  if job and job.header.failed then
    outcomes.clear_failure(job)
    jobs.delete(job)
  end
end

function on.unmerge(key)
  redis.call("HDEL", space.prefix .. "merges", key)
end

function on.stop(id, name)
  local group = groups.get(id)
  sweep(name, "SSCAN", groups.key("pending", id), function(job_id)
    local job = jobs.get(job_id)
    if job then
      claims.cancel(job, group.stopped)
    else
      gates.open(gates.get("~" .. id)) -- Its record is corrupt. A claim fails it, once it can reach its lane.
    end
  end)
end

-- A group goes when nothing has happened to it for its ttl, but never with jobs pending.
function on.group(id, name)
  local group = groups.get(id)
  if group.pending > 0 or group.touched + group.ttl > space.now then
    timers.set(name, (group.pending > 0 and space.now or group.touched) + group.ttl)
  else
    if not group.closed then
      groups.close(id, group)
    end
    groups.delete(id)
  end
end

local function fire_timers()
  space.budget = TIMERS_AT_ONCE
  for _, name in ipairs(redis.call("ZRANGEBYSCORE", timers.key, "-inf", space.now, "LIMIT", 0, TIMERS_AT_ONCE)) do
    if space.budget <= 0 then
      return
    elseif redis.call("ZREM", timers.key, name) == 1 then -- An earlier timer may have cleared it.
      local kind, subject = string.match(name, "^(%S+) (.*)$")
      space.budget = space.budget - 1
      on[kind](subject, name)
    end
  end
end

local function first_score(key)
  return tonumber(redis.call("ZRANGE", key, "0", "0", "WITHSCORES")[2]) or math.huge
end

-- Move due jobs into their lanes. Returns the place of the first job left behind.
local function promote(schedule)
  local last = space.micros - schedule.offset
  local rows = redis.call("ZRANGEBYSCORE", schedule.key, "-inf", last, "WITHSCORES", "LIMIT", 0, PROMOTIONS_AT_ONCE)
  local count = 0
  space.budget = PROMOTIONS_AT_ONCE
  while 2 * count < #rows and space.budget > 0 do
    count, space.budget = count + 1, space.budget - 1
    local corrupt = waiting.promote(rows[2 * count - 1], rows[2 * count] + schedule.offset)
    if corrupt then
      outcomes.fail_corrupt(corrupt)
    end
  end
  if count > 0 then
    redis.call("ZREMRANGEBYRANK", schedule.key, 0, count - 1)
  end
  return first_score(schedule.key) + schedule.offset
end

-- Do a share of what is due. If due jobs are left in a schedule, returns the place of the first.
function chores.run()
  fire_timers()
  local next_job = math.min(promote(waiting.delayed), promote(waiting.dated))
  space.due = math.huge
  space.expect(math.min(next_job, first_score(timers.key) * 1000))
  return next_job <= space.micros and next_job or nil
end

return chores
