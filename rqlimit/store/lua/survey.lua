-- Describe some queues, limits, gates, workers, groups or jobs, as they all are at one instant. Writes nothing.
--
-- ARGV: the kind, how many members (keys, jobs) to show of each, then names. The caller keeps the names few.
-- Reply: now, the clock's offset in ms, and for each name its JSON; or "" if there is no such thing.
--        store/survey.py has the fields.

local space = require("space")
local counts = require("counts")
local timers = require("timers")
local queues = require("queues")
local jobs = require("jobs")
local rates = require("rates")
local gates = require("gates")
local lanes = require("lanes")
local waiting = require("waiting")
local groups = require("groups")
local claims = require("claims")

local DUE_COUNTED = 500
local kind, most = ARGV[1], tonumber(ARGV[2])
local prefix, now = space.prefix, space.now
local describe = {}

-- Jobs that are due stay in a schedule until some worker moves them. They count as queued all the same.
local function due_by_queue()
  local due = {}
  for _, schedule in ipairs({ waiting.delayed, waiting.dated }) do
    local last = space.digits(space.micros - schedule.offset)
    local rows = redis.call("ZRANGEBYSCORE", schedule.key, "-inf", last, "WITHSCORES", "LIMIT", 0, DUE_COUNTED)
    for index = 1, #rows, 2 do
      local job = jobs.get(jobs.id_of(rows[index]))
      if job then
        local found = space.slot(due, job.header.queue)
        found.count = (found.count or 0) + 1
        found.oldest = math.min(found.oldest or math.huge, rows[index + 1] + schedule.offset)
      end
    end
  end
  return due
end

local due = kind == "queue" and due_by_queue()

function describe.queue(name)
  local function count(state)
    return counts.get(state .. " " .. name)
  end
  local settings, late = queues.get(name), due[name] or { count = 0, oldest = math.huge }
  local head = redis.call("ZRANGE", prefix .. "lanes:" .. name, 0, 0, "WITHSCORES")[2]
  local oldest = math.min(tonumber(head) or math.huge, late.oldest)
  return {
    scheduled = count("scheduled") + count("retrying") - late.count,
    queued = count("queued") + count("stray") + late.count,
    running = count("running") + count("riding") + count("away"),
    slots = count("running"),
    failed = redis.call("ZCARD", prefix .. "failed:" .. name),
    waited = oldest < math.huge and math.max(0, (space.micros - oldest) / 1000) or nil,
    size = settings.size, aging = settings.aging, paused = settings.paused, trees = settings.trees,
  }
end

function describe.gate(id)
  local gate = gates.get(id)
  local state = gate.state
  return {
    declared = gate.limit.declared, size = gate.size, override = state.size,
    paused = state.paused, limit_paused = gate.limit.paused, retry_at = state.retry_at,
    used = gate.rate and rates.total(gate) or state.used, queued = state.queued, lanes = state.lanes,
    held_for = state.hold and state.hold.job, first_at = state.first_at, tat = state.tat,
    interval = gate.rate and gate.interval or nil, allowed = gate.rate and gate.allowed or nil,
  }
end

function describe.limit(name)
  local limit, shown = gates.limit(name), {}
  local backlog, overrides = prefix .. "backlog:" .. name, prefix .. "overrides:" .. name
  local unkeyed = redis.call("HEXISTS", prefix .. "gates", name) == 1 and { name } or {}
  local backed_up = redis.call("ZREVRANGE", backlog, 0, most - 1)
  local latest = not backed_up[1] and { redis.call("GET", gates.latest_key(name)) or nil } or {}
  local overridden = redis.call("SSCAN", overrides, 0, "COUNT", most)[2]
  for _, ids in ipairs({ unkeyed, backed_up, latest, overridden }) do
    for index = 1, math.min(#ids, most) do
      shown[ids[index]] = describe.gate(ids[index])
    end
  end
  return {
    declared = limit.declared, override = limit.size, paused = limit.paused, gates = shown,
    running = counts.get("used " .. name) / 1000000, backlog = counts.get("backlog " .. name),
    backed_up = redis.call("ZCARD", backlog), overridden = redis.call("SCARD", overrides),
  }
end

function describe.worker(id)
  local description, held = redis.call("HGET", prefix .. "workers", id), claims.key(id)
  if not description then
    return nil
  end
  local worker, rows = cjson.decode(description), redis.call("HSCAN", held, 0, "COUNT", most + 1)[2]
  worker.ends = tonumber(redis.call("ZSCORE", prefix .. "leases", id))
  worker.running = redis.call("HLEN", held) - redis.call("HEXISTS", held, claims.PADDING)
  worker.claims = {}
  for index = 1, math.min(#rows, 2 * most + 2), 2 do
    worker.claims[rows[index]] = rows[index] ~= claims.PADDING and rows[index + 1] or nil
  end
  return worker
end

function describe.group(id)
  local group = groups.get(id)
  if group then
    group.running = gates.get("~" .. id).state.used
  end
  return group
end

function describe.job(id)
  local job = jobs.get(id)
  if not job then
    return nil
  end
  local lane = lanes.of(job.header)
  local position = { kept = job.header.kept, ahead = redis.call("ZRANK", lane.key, jobs.entry(job)) or nil }
  if position.ahead then
    local head = jobs.get(jobs.id_of(redis.call("ZRANGE", lane.key, 0, 0)[1]))
    position.length, position.leaves_at = redis.call("ZCARD", lane.key), timers.get("lane " .. lane.id)
    position.head, position.head_costs = head and head.id or nil, head and head.header.gates or nil
  elseif not waiting.find(job) then
    position.worker = claims.owner(id)
  end
  if position.worker then
    local claim = claims.get(position.worker, id)
    position.since, position.away = claims.granted_at(claim), claim.header.away
    position.stopping = redis.call("HEXISTS", claims.cancels_key(position.worker), id) == 1
  end
  return position
end

local replies = { now, math.floor(space.offset_micros / 1000) }
for index = 3, #ARGV do
  local found = describe[kind](ARGV[index])
  replies[index] = found and cjson.encode(found) or ""
end
return replies
