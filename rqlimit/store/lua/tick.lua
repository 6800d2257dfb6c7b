-- Declare a worker's schedules, and enqueue a job for each one whose tick has come.
--
-- ARGV: worker, then for each schedule its proposal as JSON (see store/schedules.py) and a job's id, header,
--       options and arguments. The id is empty if the worker offers no job.
-- Reply: the wall clock, then for each schedule {what happened, through, next}. What happened is "standby"
--        while another version governs, "enqueued", "skipped", "refused", or nothing.
-- Twice: a tick is taken only if `through` is still what the worker saw, and taking it moves `through`. So
--        neither a repeat nor another worker makes a second job.

local space = require("space")
local jobs = require("jobs")
local intake = require("intake")
local schedules = require("schedules")

local LONGEST_STEP_BACK_MS = 3 * 3600000 -- Beyond this the clock was simply wrong, and ticks do not wait for it.
local worker, now = ARGV[1], schedules.now
local description = redis.call("HGET", space.prefix .. "workers", worker)
local started = description and cjson.decode(description).started

-- Another version takes over. Its ticks count from the worker's last look, so that none falls into the gap, or
-- from a tick that was missed, so that downtime is still made up for.
local function adopt(record, proposal)
  local from = math.min(proposal.looked or now, record.next and record.next - 1 or now)
  record.through, record.next = math.max(record.through or now, from), nil
  record.version, record.description, record.kin = proposal.version, proposal.description, proposal.kin
end

local function take_tick(record, proposal, id, header, options, payload)
  record.through, record.next = now, proposal.following
  local previous = not proposal.overlap and record.job and jobs.get(record.job)
  if previous and not previous.header.failed then
    return "skipped"
  elseif header == "" then
    return "refused"
  end
  local exceptions = {}
  intake.add(header, options == "" and {} or cjson.decode(options), { id, payload }, 1, 1, exceptions)
  if exceptions[2] and exceptions[2] ~= "same" then
    return "refused"
  end
  record.job = exceptions[3] or id
  return "enqueued"
end

local function consider(proposal, id, ...)
  local task, event = proposal.task, ""
  if not started then
    return { "standby", 0, 0 }
  end
  schedules.hold(task, worker, started, proposal.version)
  local _, version = schedules.governor(task, true)
  if version ~= proposal.version then
    return { "standby", 0, 0 }
  end
  local record = schedules.get(task) or {}
  if record.version ~= version then
    adopt(record, proposal)
  elseif record.through > now + LONGEST_STEP_BACK_MS then
    record.through, record.next = now, nil
  elseif record.through == proposal.through then
    record.next, record.kin = proposal.due, proposal.kin
    if proposal.due <= now and id ~= "" then
      event = take_tick(record, proposal, id, ...)
    end
  end
  schedules.save(task, record)
  return { event, record.through, record.next or 0 }
end

local replies = { now }
for at = 2, #ARGV, 5 do
  replies[#replies + 1] = consider(cjson.decode(ARGV[at]), unpack(ARGV, at + 1, at + 4))
end
space.commit()
return replies
