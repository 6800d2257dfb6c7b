-- A worker reports on its jobs, does a share of the chores, and claims more.
--
-- ARGV: worker, exchange number, free slots, plan, lead in ms (see rates.lua), number of reports; that many pairs
--       of report and body; then id, result, ... of the jobs that succeeded.
--       The plan is "<queue> <most> ...": where to claim, in order. "-" for <most> only resumes.
-- Reply: state, now, the clock's offset in ms, ms until the next exchange is due or -1, the first fencing
--        token, whether a queue has a semaphore, {id, reason, ...} to cancel, {id, record, place, ...} to run.
--        The state is "ok"; "lost" if the lease is gone; "repeat"; or "gap" if Redis has lost an exchange.
-- Twice: a repeat changes nothing. It and a gap are answered with all of the worker's claims.

local space = require("space")
local queues = require("queues")
local jobs = require("jobs")
local rates = require("rates")
local claims = require("claims")
local reports = require("reports")
local successes = require("successes")
local chores = require("chores")
local grants = require("grants")
local dispatch = require("dispatch")

local CLAIM_STEPS = 300 -- A step is a look at the tree, or reading a gate.
local KEEPER_RANGE_MICROS = 2000000 -- Workers poll more often than this.
local EXCHANGES = space.prefix .. "exchanges"

local worker, number, want, plan = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
local first_success = 7 + 2 * ARGV[6]

local last_number = tonumber(redis.call("HGET", EXCHANGES, worker))
if not last_number then
  return { "lost" }
end
local state = number == last_number + 1 and "ok" or number <= last_number and "repeat" or "gap"
local cancels_key = claims.cancels_key(worker)
local has_cancels = redis.call("EXISTS", cancels_key) == 1
space.allow_when_full()

local horizon
if state ~= "repeat" then
  redis.call("HSET", EXCHANGES, worker, ARGV[2])
  for at = 7, first_success - 1, 2 do
    reports.apply(worker, cjson.decode(ARGV[at]), ARGV[at + 1])
  end
  successes.apply(worker, ARGV, first_success, has_cancels)
  if space.due <= space.micros then
    horizon = chores.run()
    jobs.flush()
  end
end

local has_semaphore = 0
space.budget = CLAIM_STEPS
rates.lead = tonumber(ARGV[5])
dispatch.begin(worker, horizon)
for queue, most in string.gmatch(plan, "(%S+) (%S+)") do
  has_semaphore = queues.get(queue).size and 1 or has_semaphore
  if state == "ok" then
    want = want - dispatch.claim(queue, math.min(want, tonumber(most) or want), most ~= "-")
  end
end
grants.record(claims.key(worker))

if state ~= "ok" then
  local rows = redis.call("HGETALL", claims.key(worker))
  for index = 1, #rows, 2 do
    local job = claims.parse(worker, rows[index], rows[index + 1])
    if job then
      local record = job.text .. (jobs.get(job.id) or { payload = "" }).payload
      grants.repeat_claim(job.id, record, space.digits(claims.place(job)))
    end
  end
end

local first_token = space.counter + 1
space.counter = space.counter + #grants.told() / 3

-- One worker, the keeper, wakes up for the next due time; the others sleep until it finds them work.
local wait = (state ~= "ok" or space.budget <= 0) and 0 or -1
local is_acquirer = string.sub(plan, 1, 1) == "~" -- It cannot count on there being any worker.
space.commit(function()
  if space.due >= space.micros + KEEPER_RANGE_MICROS then
    return
  elseif space.keeper == "" and not is_acquirer then
    space.keeper = worker
  end
  if space.keeper == worker or is_acquirer then
    wait = wait == 0 and 0 or math.max(0, math.ceil((space.due - space.micros) / 1000))
  end
end)

local cancels = has_cancels and redis.call("HGETALL", cancels_key) or {}
return { state, space.now, space.offset_micros / 1000, wait, first_token, has_semaphore, cancels, grants.told() }
