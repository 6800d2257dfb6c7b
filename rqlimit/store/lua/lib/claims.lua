-- Claims: the jobs that a worker is running, and what each of them holds.
--
-- "claims:<worker>" maps a job's id to its header and "<place> <granted at>". While a job runs, this header is
-- the one that counts, so what is given back always matches what was taken. It may add `away` (the job is
-- waiting for other jobs, without its queue and group slots) and, in a batch, `took` or `rider`.

local space = require("space")
local counts = require("counts")
local timers = require("timers")
local queues = require("queues")
local jobs = require("jobs")
local gates = require("gates")
local lanes = require("lanes")
local waiting = require("waiting")
local outcomes = require("outcomes")

local NONE = {}
local workers -- all that have a lease; nil until it matters
local claims = { PADDING = "" } -- a field that is not a job; see join.lua

space.on_begin(function()
  workers = nil
end)

function claims.key(worker)
  return space.prefix .. "claims:" .. worker
end

function claims.cancels_key(worker)
  return space.prefix .. "cancels:" .. worker
end

-- The job, with `worker` and `grant` and no payload; or nil if `text` is no claim.
function claims.parse(worker, id, text)
  local header, line, length = jobs.header_of(text)
  if header then
    return { id = id, header = header, text = line, worker = worker, grant = string.sub(text, length + 1) }
  elseif text and id ~= claims.PADDING then
    -- A claim that cannot be read must still end, or its lease never would. The job's record stands in for it.
    local job = jobs.get(id) or jobs.salvage(id, {})
    return claims.parse(worker, id, job.text .. space.digits(space.micros) .. " " .. space.now)
  end
end

-- The cost that a running job was charged at each gate.
function claims.costs(job)
  local header = job.header
  return header.took or header.rider and NONE or header.gates
end

-- Give back all that a job holds, once its function has stopped. The caller removes the claim.
-- `count` may be more than 1 for plain jobs that have its header.
-- An ordered gate stays with the job, as `kept`, until outcomes.conclude.
function claims.release(job, count)
  local header = job.header
  local ordered
  for id, cost in pairs(header.kept) do
    ordered = ordered or {}
    ordered[id] = cost
  end
  for id, cost in pairs(claims.costs(job)) do
    local gate = gates.get(id)
    if gate.declared.ordered or header.kept[id] then
      ordered = ordered or {}
      ordered[id] = ordered[id] or cost
    elseif not (header.away and header.group and id == "~" .. header.group) then
      gates.release(gate, cost * count)
    end
  end
  if header.away then
    counts.add("away " .. header.queue, -1)
    lanes.remove(lanes.resuming(header, job.worker), job.id)
  elseif header.rider then
    counts.add("riding " .. header.queue, -count)
  else
    counts.add("running " .. header.queue, -count)
    queues.stir(header.queue)
  end
  if ordered or header.away or header.batch then
    jobs.edit(job, { kept = ordered or false, away = false, took = false, rider = false })
  end
end

function claims.get(worker, id)
  return claims.parse(worker, id, redis.call("HGET", claims.key(worker), id))
end

function claims.place(job)
  return tonumber(string.match(job.grant, "^%S+"))
end

function claims.granted_at(job)
  return tonumber(string.match(job.grant, "%S+$"))
end

function claims.save(job, changes)
  redis.call("HSET", claims.key(job.worker), job.id, jobs.edit(job, changes).text .. job.grant)
end

-- The worker that runs a job, if any.
function claims.owner(id)
  workers = workers or redis.call("ZRANGE", space.prefix .. "leases", "0", "-1")
  space.budget = space.budget - #workers / 10
  for _, worker in ipairs(workers) do
    if redis.call("HEXISTS", claims.key(worker), id) == 1 then
      return worker
    end
  end
end

-- End a run. Returns true if that also ended the job, because someone had asked to cancel it.
function claims.finish(job)
  redis.call("HDEL", claims.key(job.worker), job.id)
  claims.release(job, 1)
  local reason = redis.call("HGET", claims.cancels_key(job.worker), job.id)
  if reason then
    redis.call("HDEL", claims.cancels_key(job.worker), job.id)
    outcomes.conclude(job, "c", reason)
  end
  return reason ~= false
end

-- Have a job whose run has ended wait again: in its old place, or after `delay_ms`.
function claims.requeue(job, changes, delay_ms)
  if job.header.stray and not changes.stray then -- A worker has known its task after all.
    changes.stray = false
    timers.clear("stray " .. job.id)
  end
  local has_kept = next(job.header.kept)
  jobs.save(job, changes)
  if has_kept then
    jobs.note_kept(job.id, job.header.kept)
  end
  if delay_ms then
    waiting.put(job, space.take_places(1) + delay_ms * 1000, waiting.delayed)
  else
    waiting.put(job, claims.place(job))
  end
end

-- A waiting job is cancelled at once. A running one is marked, and keeps its slots until it has stopped.
-- Returns whether the job ends as cancelled.
function claims.cancel(job, reason, spare_running)
  if job.header.failed then
    return false
  elseif job.header.after or waiting.take(job) then
    outcomes.conclude(job, "c", reason)
    return true
  end
  local worker = not spare_running and claims.owner(job.id)
  if worker then
    redis.call("HSETNX", claims.cancels_key(worker), job.id, reason)
    queues.ring("~" .. worker)
  end
  return worker and true or false
end

return claims
