-- Taking in new jobs. store/submissions.py describes the options.

local space = require("space")
local headers = require("headers")
local jobs = require("jobs")
local gates = require("gates")
local lanes = require("lanes")
local groups = require("groups")
local placing = require("placing")

local NONE = {}
local format = string.format -- Redis would format a number as a float, which takes four times as long.
local intake = {}

-- Why these jobs may not be taken in, if there is a reason.
local function objection(header, options)
  for _, id in ipairs(options.oversize or NONE) do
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

-- Jobs with nothing special about them, in bulk.
local function add_plain(header, text, arguments, first, count)
  local records, rows, ids, place = {}, {}, {}, space.take_places(count)
  local line, big = headers.abbreviate(header, text), header.big
  for index = 1, count do
    local id = arguments[first + 2 * index - 2]
    records[2 * index - 1], records[2 * index] = id, big and line or line .. arguments[first + 2 * index - 1]
    rows[2 * index - 1], rows[2 * index], ids[index] = format("%d", place + index - 1), id, id
  end
  if big then
    redis.call("HSET", jobs.payloads_key, unpack(arguments, first, first + 2 * count - 1))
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
  local header = headers.read(text)
  local refusal, cause = objection(header, options)
  local option = next(options)
  local is_plain = not option or option == "parent" and not next(options, option)
  if is_plain and not (refusal or header.after or header.group and is_shut(header.group)) then
    return add_plain(header, text, arguments, first, count)
  end
  for index = first, first + 2 * count - 1, 2 do
    local id, code, detail = arguments[index], refusal, cause
    if not refusal then
      code, detail = placing.add({ id = id, header = header, text = text }, arguments[index + 1], options)
    end
    if code then
      exceptions[#exceptions + 1], exceptions[#exceptions + 2], exceptions[#exceptions + 3] = id, code, detail
    end
  end
end

return intake
