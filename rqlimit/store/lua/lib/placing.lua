-- Taking in one job that has options: a time, an expiry, an id of its own, uniqueness or coalescing.

local space = require("space")
local timers = require("timers")
local jobs = require("jobs")
local waiting = require("waiting")
local groups = require("groups")

local MERGES = space.prefix .. "merges"
local placing = {}

-- A place, and the schedule in which to wait for it.
local function place_for(job, options)
  local place = space.take_places(1)
  if options.at then
    jobs.edit(job, { ticket = jobs.ticket(place) })
    return options.at + space.offset_micros, waiting.dated
  elseif options.delay then
    return place + options.delay * 1000, waiting.delayed
  end
  return place
end

local function set_expiry(job, options, place)
  if options.expires then
    local at = options.expires.at and math.ceil((options.expires.at + space.offset_micros) / 1000)
      or math.max(space.now, math.ceil(place / 1000)) + options.expires.after
    jobs.edit(job, { expires_at = at })
    timers.set("expire " .. job.id, at)
  end
end

-- Coalescing. Returns the id of the job that this call was merged into, if any.
local function merge(job, payload, options)
  local mode = options.merge
  local id = redis.call("HGET", MERGES, mode.key)
  if mode.kind == "throttle" then
    return (timers.get("unmerge " .. mode.key) or 0) > space.now and id
  end
  local earlier = id and jobs.get(id)
  if not earlier or earlier.header.ran or earlier.header.failed or earlier.header.group ~= job.header.group then
    return
  end
  local place, schedule = waiting.take(earlier)
  if not place then
    return
  end
  local was = earlier.header
  jobs.delete(earlier)
  job.id = id
  jobs.set_payload(job, payload)
  jobs.save(job, {
    merge = mode.key, merged_at = was.merged_at, ticket = was.ticket, unique = was.unique,
    expires_at = was.expires_at, kept = was.kept,
  })
  if mode.kind == "debounce" then
    local latest = (was.merged_at + (mode.max_wait or math.huge)) * 1000
    place, schedule = math.max(place, math.min(space.micros + mode.period * 1000, latest)), waiting.delayed
  end
  set_expiry(job, options, place)
  waiting.put(job, place, schedule)
  return id
end

-- Begin a period of coalescing with this job. Returns how long the job waits, in milliseconds.
local function begin_merging(job, mode)
  redis.call("HSET", MERGES, mode.key, job.id)
  if mode.kind == "throttle" then
    timers.set("unmerge " .. mode.key, space.now + mode.period)
    return 0
  end
  jobs.edit(job, { merge = mode.key, merged_at = space.now })
  if mode.kind == "sample" then
    return mode.period - math.floor((space.micros - space.offset_micros) / 1000) % mode.period
  end
  return math.min(mode.period, mode.max_wait or mode.period)
end

-- Where a call's uniqueness is kept: with its group, for the group's life, or else until its outcome.
local function unique_field(header, options)
  local hash = header.group and groups.key("unique", header.group) or space.prefix .. "unique"
  if options.driver then
    -- A named group's driver may be a second run. Its n-th such call is the first run's n-th.
    local field = options.driver .. " " .. options.unique
    return hash, options.unique .. " " .. redis.call("HINCRBY", hash, field, 1)
  end
  return hash, options.unique
end

local function is_unfinished(id)
  local job = jobs.get(id)
  return job and job.header.unique and not job.header.failed
end

-- Returns nothing if the job is enqueued under its own id, and otherwise a code and a detail.
function placing.add(job, payload, options)
  local header, id = job.header, job.id
  if options.named and (jobs.exists(id) or redis.call("EXISTS", space.prefix .. "outcome:" .. id) == 1
      or header.group and redis.call("HEXISTS", groups.key("members", header.group), id) == 1) then
    return
  end
  local group_id = header.group or header.after
  local group = group_id and groups.get(group_id)
  local hash, field, same
  if header.after then
    same = group and group.final
  elseif options.unique and (group or not group_id) then
    hash, field = unique_field(header, options)
    same = redis.call("HGET", hash, field)
    if same and not group and not is_unfinished(same) then
      same = nil -- Its record was corrupt, so it could not give up its uniqueness.
    end
  end
  if same then
    return "same", same
  elseif group_id and (not group or group.closed or group.stopped and not header.after) then
    return "closed", group_id
  end
  same = options.merge and merge(job, payload, options)
  if field and (header.group or not same) then
    redis.call("HSET", hash, field, same or id)
  end
  if same then
    return "same", same
  elseif field and not header.group then
    jobs.edit(job, { unique = field })
  end
  jobs.set_payload(job, payload)
  jobs.save(job)
  if header.after then
    group.final = id
    return groups.save(group_id, group)
  elseif options.merge then
    options = setmetatable({ delay = (options.delay or 0) + begin_merging(job, options.merge) }, { __index = options })
  end
  local place, schedule = place_for(job, options)
  set_expiry(job, options, place)
  waiting.put(job, place, schedule)
  if group then
    groups.join(group_id, { id })
  end
end

return placing
