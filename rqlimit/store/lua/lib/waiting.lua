-- Where a job waits: in its lane once it is due, and in a schedule before that.
--
-- "scheduled" holds delays, on the namespace's clock. "dated" holds `at=` times, on Redis's wall clock.
-- So a step of the wall clock neither stretches a delay nor starts a dated job early.
--
-- Both are shared by all queues. So that a corrupt record cannot upset the counts or its group, "tallied" says
-- where a scheduled job was counted, as "<state> <queue> <group>", unless that is the commonest case.

local space = require("space")
local counts = require("counts")
local jobs = require("jobs")
local lanes = require("lanes")

local TALLIED, COMMONEST = space.prefix .. "tallied", "scheduled default "
local waiting = {
  delayed = { key = space.prefix .. "scheduled", offset = 0 },
  dated = { key = space.prefix .. "dated", offset = nil },
}

space.on_begin(function()
  waiting.dated.offset = space.offset_micros
end)

local function count_scheduled(job, change)
  local header = job.header
  local count = (header.ran and "retrying " or "scheduled ") .. header.queue
  local tally = count .. " " .. (header.group or "")
  counts.add(count, change)
  if tally ~= COMMONEST and change > 0 then
    redis.call("HSET", TALLIED, job.id, tally)
  elseif tally ~= COMMONEST then
    redis.call("HDEL", TALLIED, job.id)
  end
end

-- The caller has taken this entry from a schedule: put its job in line. If the job's record is corrupt, returns
-- what can be salvaged instead.
function waiting.promote(entry, place)
  local id = jobs.id_of(entry)
  local job = jobs.get(id)
  if job then
    count_scheduled(job, -1)
    return lanes.add(job, place)
  end
  local state, queue, group = string.match(redis.call("HGET", TALLIED, id) or COMMONEST, "(%S+) (%S+) (%S*)")
  job = jobs.salvage(id, { queue = queue, group = group ~= "" and group, ran = state == "retrying" })
  count_scheduled(job, -1)
  return job
end

-- Put a job in line at `place`, or into `schedule` until then.
function waiting.put(job, place, schedule)
  if schedule and place > space.micros then
    redis.call("ZADD", schedule.key, place - schedule.offset, jobs.entry(job))
    count_scheduled(job, 1)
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
    count_scheduled(job, -1)
  elseif place then
    lanes.remove(lanes.of(job.header), jobs.entry(job))
  end
  return place, schedule
end

return waiting
