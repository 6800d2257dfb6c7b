-- Where a job waits: in its lane once it is due, and in a schedule before that.
--
-- "scheduled" holds delays, on the namespace's clock. "dated" holds `at=` times, on Redis's wall clock.
-- So a step of the wall clock neither stretches a delay nor starts a dated job early.

local space = require("space")
local counts = require("counts")
local jobs = require("jobs")
local lanes = require("lanes")

local waiting = {
  delayed = { key = space.prefix .. "scheduled", offset = 0 },
  dated = { key = space.prefix .. "dated", offset = space.offset_micros },
}

function waiting.count_scheduled(header, change)
  counts.add((header.ran and "retrying " or "scheduled ") .. header.queue, change)
end

-- Put a job in line at `place`, or into `schedule` until then.
function waiting.put(job, place, schedule)
  if schedule and place > space.micros then
    redis.call("ZADD", schedule.key, place - schedule.offset, jobs.entry(job))
    waiting.count_scheduled(job.header, 1)
    space.expect(place)
  else
    lanes.add(job, place)
  end
end

-- A waiting job's place, and its schedule if it is in one. Nothing if it is not waiting.
function waiting.find(job)
  local entry = jobs.entry(job)
  for _, schedule in ipairs({ waiting.delayed, waiting.dated }) do
    local score = redis.call("ZSCORE", schedule.key, entry)
    if score then
      return score + schedule.offset, schedule
    end
  end
  return tonumber(redis.call("ZSCORE", lanes.of(job.header).key, entry))
end

-- Take a job out of waiting. Returns what waiting.find does.
function waiting.take(job)
  local place, schedule = waiting.find(job)
  if schedule then
    redis.call("ZREM", schedule.key, jobs.entry(job))
    waiting.count_scheduled(job.header, -1)
  elseif place then
    lanes.remove(lanes.of(job.header), jobs.entry(job))
  end
  return place, schedule
end

return waiting
