-- What a worker can say about its jobs, apart from successes (see successes.lua).
-- A report on a job that the worker does not hold changes nothing.

local space = require("space")
local counts = require("counts")
local timers = require("timers")
local queues = require("queues")
local jobs = require("jobs")
local rates = require("rates")
local gates = require("gates")
local lanes = require("lanes")
local watchers = require("watchers")
local outcomes = require("outcomes")
local claims = require("claims")
local crashes = require("crashes")

local STRAY_MS = 86400000
local UPDATES_KEPT = "1000"
local reports = {}

-- Reports that end a run. Each gets the job with its slots given back, the report, and the report's body.
local ending = {}

function ending.fail(job, _, error_json)
  outcomes.conclude(job, "f", error_json)
end

function ending.cancel(job, _, reason)
  outcomes.conclude(job, "c", reason)
end

function ending.retry(job, report, error_json)
  outcomes.log_error(job, error_json)
  local changes = { attempt = job.header.attempt + 1, errors = true, ran = true, deferred_at = false }
  claims.requeue(job, changes, report.delay)
end

function ending.release(job, report)
  claims.requeue(job, { ran = not report.unused or job.header.ran })
end

function ending.snooze(job, report)
  claims.requeue(job, { snoozed_at = job.header.snoozed_at or space.now, ran = true }, report.delay)
end

-- RetryAfter. The gates have been paused; if the job waits for none of them, it waits out the delay itself.
function ending.defer(job, report)
  local is_held_back = false
  for _, gate in ipairs(report.pause or {}) do
    is_held_back = is_held_back or (job.header.gates[gate] and not job.header.kept[gate])
  end
  local changes = { deferred_at = job.header.deferred_at or space.now, ran = true }
  claims.requeue(job, changes, not is_held_back and report.delay)
end

-- The worker's code declares limits that the job was enqueued without.
function ending.refile(job, report)
  local kept = {}
  for gate, cost in pairs(job.header.kept) do
    if report.gates[gate] == cost then
      kept[gate] = cost
    else
      gates.release(gates.get(gate), cost)
    end
  end
  claims.requeue(job, { gates = report.gates, kept = kept, batch = report.batch })
end

-- The worker does not know the job's task.
function ending.stray(job)
  timers.set("stray " .. job.id, space.now + STRAY_MS)
  claims.requeue(job, { stray = true })
end

function ending.crash(job, _, cause)
  crashes.blame(job, cause)
end

-- Reports on a job that goes on running.
local interim = {}

function interim.settle(job, report)
  local gate = gates.get(report.gate)
  if report.change < 0 then
    gates.refund(gate, -report.change, claims.granted_at(job))
  elseif gate.rate then
    rates.charge(gate, report.change, space.now)
  end
end

function interim.redate(job)
  for id, cost in pairs(claims.costs(job)) do
    if gates.get(id).rate then
      rates.redate(gates.get(id), cost, claims.granted_at(job))
    end
  end
  job.grant = space.digits(claims.place(job)) .. " " .. space.now
  claims.save(job, {})
end

function interim.update(job, _, value)
  local stream = "updates:" .. job.id
  redis.call("XADD", space.prefix .. stream, "MAXLEN", UPDATES_KEPT, "*", "value", value)
  watchers.publish(watchers.stream_topic(stream), "")
  if not job.header.updates then
    claims.save(job, { updates = true })
  end
end

function interim.suspend(job)
  local header = job.header
  if not header.away then
    counts.add("running " .. header.queue, -1)
    counts.add("away " .. header.queue, 1)
    queues.stir(header.queue)
    if header.group then
      gates.release(gates.get("~" .. header.group), header.gates["~" .. header.group])
    end
    claims.save(job, { away = true })
  end
end

function interim.resume(job)
  local lane = lanes.resuming(job.header, job.worker)
  if job.header.away and not redis.call("ZSCORE", lane.key, job.id) then
    lanes.push(lane, { space.take_places(1), job.id })
  end
end

-- `acquire` waits in line as a job with no task, in a queue that only the process that asked serves.
local function ask(id, header_text)
  local job = jobs.parse(id, header_text)
  jobs.save(job)
  lanes.add(job, space.take_places(1))
end

local function withdraw(worker, id)
  local job = claims.get(worker, id)
  if job then
    return job
  end
  job = jobs.get(id)
  if job then
    claims.cancel(job, "", true)
  end
end

function reports.apply(worker, report, body)
  local kind, id = report.kind, report.id
  if kind == "ask" then
    return ask(id, body)
  end
  local job = kind == "withdraw" and withdraw(worker, id) or claims.get(worker, id)
  for _, gate in ipairs(job and report.pause or {}) do
    gates.back_off(gates.get(gate), space.now + report.delay, claims.granted_at(job))
  end
  if not job then
    return
  elseif interim[kind] then
    return interim[kind](job, report, body)
  end
  if report.unused then
    for gate, cost in pairs(claims.costs(job)) do
      gates.refund(gates.get(gate), cost, claims.granted_at(job))
    end
  end
  if not claims.finish(job) then
    (ending[kind] or ending.cancel)(job, report, body)
  end
end

return reports
