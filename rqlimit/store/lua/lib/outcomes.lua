-- The end of a job. Every job passes through outcomes.conclude or outcomes.succeed_all exactly once.
--
-- An outcome is "<code><attempt> <time> <queue> <task>\n<body>". The code is s, with the packed result; f, with
-- the error as JSON; or c, with the reason. A failed job keeps its record, so that it can be retried.

local space = require("space")
local timers = require("timers")
local jobs = require("jobs")
local gates = require("gates")
local groups = require("groups")
local watchers = require("watchers")

local OUTCOME = space.prefix .. "outcome:"
local ERRORS_KEPT = 100
local labels = {}
local is_watched -- whether anybody waits for any job; nil until it matters
local outcomes = { prefix = OUTCOME }

space.on_begin(function()
  is_watched = nil
end)

-- What jobs with one header have in common, worked out once.
local function label_of(header)
  local has_ties = next(header.kept) or header.unique or header.merge or header.expires_at or header.stray
    or header.updates
  return space.remember(labels, header, {
    before_time = space.digits(header.attempt + 1) .. " ",
    after_time = " " .. header.queue .. " " .. header.task .. "\n",
    ttl = header.result_ttl > 0 and space.digits(header.result_ttl),
    has_ties = has_ties,
    is_plain = not (has_ties or header.errors or header.away),
  })
end

-- Give the jobs ids[first..last], which have this header, their outcomes: `start`, and then each one's body.
local function record(header, ids, start, bodies, first, last, ttl)
  local group, call = header.group, redis.call
  if is_watched == nil then
    is_watched = call("EXISTS", space.prefix .. "watchers") == 1
  end
  for index = first, last do
    local id, outcome = ids[index], start .. bodies[index]
    if not (group and groups.record(group, id, outcome)) and ttl then
      call("SET", OUTCOME .. id, outcome, "PX", ttl)
    end
    if is_watched then
      watchers.publish(id, outcome)
    end
  end
end

-- Whether a running job leaves nothing behind but its record, its slots and its place in a group.
function outcomes.is_plain(header)
  return (labels[header] or label_of(header)).is_plain
end

-- outcomes.conclude for the successes of the plain jobs ids[first..last], which have this header.
function outcomes.succeed_all(header, ids, results, first, last)
  local label = labels[header] or label_of(header)
  jobs.delete_plain(header, ids, first, last)
  record(header, ids, "s" .. label.before_time .. space.now_text .. label.after_time, results, first, last, label.ttl)
end

-- An error of rqlimit's own, in the form in which workers report exceptions.
function outcomes.error(type_name, message)
  local bases = { "rqlimit._errors." .. type_name, "rqlimit._errors.RqlimitError", "builtins.Exception" }
  return cjson.encode({ type_name = type_name, message = message, bases = bases })
end

-- Keep an attempt's error. The caller saves the job, with `errors` set.
function outcomes.log_error(job, error_json)
  local key = space.prefix .. "errors:" .. job.id
  redis.call("RPUSH", key, (job.header.attempt + 1) .. " " .. space.now .. " " .. error_json)
  redis.call("LTRIM", key, -ERRORS_KEPT, -1)
end

local function unmap(hash, key, id)
  if redis.call("HGET", space.prefix .. hash, key) == id then
    redis.call("HDEL", space.prefix .. hash, key)
  end
end

-- Undo whatever a job has claimed for its whole life.
local function let_go(job)
  local header, id = job.header, job.id
  for gate, cost in pairs(header.kept) do
    gates.release(gates.get(gate), cost)
  end
  if next(header.kept) then
    jobs.note_kept(id, {})
  end
  if header.unique then
    unmap("unique", header.unique, id)
  end
  if header.merge then
    unmap("merges", header.merge, id)
  end
  if header.expires_at then
    timers.clear("expire " .. id)
  end
  if header.stray then
    timers.clear("stray " .. id)
  end
  if header.updates then
    redis.call("PEXPIRE", space.prefix .. "updates:" .. id, math.max(header.result_ttl, 1000))
  end
end

local function keep_failed(job, outcome, error_json)
  outcomes.log_error(job, error_json)
  jobs.save(job, { failed = space.now, errors = true, kept = false })
  redis.call("SET", OUTCOME .. job.id, outcome)
  redis.call("ZADD", space.prefix .. "failed:" .. job.header.queue, space.now, job.id)
  redis.call("SADD", space.prefix .. "failed-queues", job.header.queue)
  if job.header.failed_ttl then
    timers.set("forget " .. job.id, space.now + job.header.failed_ttl)
  end
end

-- End a job that is neither waiting nor claimed any more.
function outcomes.conclude(job, code, body)
  local header, id = job.header, job.id
  local label = labels[header] or label_of(header)
  local start = code .. label.before_time .. space.now_text .. label.after_time
  if label.has_ties then
    let_go(job)
  end
  if code == "f" then
    keep_failed(job, start .. body, body)
  else
    jobs.delete(job)
  end
  record(header, { id }, start, { body }, 1, 1, code ~= "f" and label.ttl)
end

function outcomes.fail(job, type_name, message)
  outcomes.conclude(job, "f", outcomes.error(type_name, message))
end

function outcomes.fail_corrupt(job)
  outcomes.fail(job, "CorruptJob", "Its record in Redis is missing or cannot be read. Enqueue it again.")
end

-- A failed job whose record has since been spoiled, rebuilt from its outcome so that it can be deleted.
function outcomes.salvage_failed(id)
  local failed, queue = string.match(redis.call("GET", OUTCOME .. id) or "", "^f%d+ (%d+) (%S+) ")
  return failed and jobs.salvage(id, { queue = queue, failed = tonumber(failed), errors = true })
end

-- Take a failed job off the list of failures, to retry it or to delete it.
function outcomes.clear_failure(job)
  local failed = space.prefix .. "failed:" .. job.header.queue
  redis.call("ZREM", failed, job.id)
  if redis.call("EXISTS", failed) == 0 then
    redis.call("SREM", space.prefix .. "failed-queues", job.header.queue)
  end
  redis.call("DEL", OUTCOME .. job.id, space.prefix .. "updates:" .. job.id)
  timers.clear("forget " .. job.id)
end

return outcomes
