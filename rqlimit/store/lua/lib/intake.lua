-- Taking in new jobs. store/submissions.py describes the options.

local space = require("space")
local timers = require("timers")
local jobs = require("jobs")
local gates = require("gates")
local lanes = require("lanes")
local waiting = require("waiting")
local groups = require("groups")

local MERGES = space.prefix .. "merges"
local now = space.now
local intake = {}

-- Why these jobs may not be taken in, if there is a reason.
local function objection(header, options)
  for _, id in ipairs(options.oversize or {}) do
    local gate = gates.get(id)
    if header.gates[id] > (gate.state.size or gate.limit.size or 0) then
      return "oversize", id
    end
  end
  local parent = options.parent
  if parent and (redis.call("HEXISTS", space.prefix .. "exchanges", parent.worker) == 0
      or redis.call("HEXISTS", space.prefix .. "claims:" .. parent.worker, parent.job) == 0) then
    return "lost", parent.job
  end
end

local function is_shut(group_id)
  local group = groups.get(group_id)
  return not group or group.closed or group.stopped
end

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
      or math.max(now, math.ceil(place / 1000)) + options.expires.after
    jobs.edit(job, { expires_at = at })
    timers.set("expire " .. job.id, at)
  end
end

-- Coalescing. Returns the id of the job that this call was merged into, if any.
local function merge(job, payload, options)
  local mode = options.merge
  local id = redis.call("HGET", MERGES, mode.key)
  if mode.kind == "throttle" then
    return (timers.get("unmerge " .. mode.key) or 0) > now and id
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
    timers.set("unmerge " .. mode.key, now + mode.period)
    return 0
  end
  jobs.edit(job, { merge = mode.key, merged_at = now })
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

local function add_one(job, payload, options)
  local header, id = job.header, job.id
  if options.named and (jobs.get(id) or redis.call("EXISTS", space.prefix .. "outcome:" .. id) == 1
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

-- Jobs with nothing special about them, in bulk.
local function add_plain(header, text, arguments, first, count)
  local records, rows, ids, place = {}, {}, {}, space.take_places(count)
  for index = 1, count do
    local id = arguments[first + 2 * index - 2]
    records[2 * index - 1], records[2 * index] = id, text .. arguments[first + 2 * index - 1]
    rows[2 * index - 1], rows[2 * index], ids[index] = place + index - 1, id, id
  end
  space.bulk("HSET", jobs.key, records)
  lanes.push(lanes.of(header), rows, header.batch)
  if header.group then
    groups.join(header.group, ids)
  end
end

-- Take in `count` jobs with one header, given as id, payload, id, payload, ... from arguments[first] on.
-- For each that is not enqueued under its own id, adds its id, a code and a detail to `exceptions`.
function intake.add(text, options, arguments, first, count, exceptions)
  local header = jobs.header(text)
  local refusal, cause = objection(header, options)
  local option = next(options)
  local is_plain = not option or option == "parent" and not next(options, option)
  if is_plain and not (refusal or header.big or header.after or header.group and is_shut(header.group)) then
    return add_plain(header, text, arguments, first, count)
  end
  for index = first, first + 2 * count - 1, 2 do
    local id, code, detail = arguments[index], refusal, cause
    if not refusal then
      code, detail = add_one({ id = id, header = header, text = text }, arguments[index + 1], options)
    end
    if code then
      exceptions[#exceptions + 1], exceptions[#exceptions + 2], exceptions[#exceptions + 3] = id, code, detail
    end
  end
end

return intake
