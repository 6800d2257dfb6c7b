-- Starting jobs: follow the tree to the best lane, and take from it for as long as it stays the best.

local space = require("space")
local counts = require("counts")
local queues = require("queues")
local jobs = require("jobs")
local tree = require("tree")
local lanes = require("lanes")
local admission = require("admission")
local outcomes = require("outcomes")
local claims = require("claims")
local grants = require("grants")
local batches = require("batches")

local GATED_LOOKAHEAD = 16 -- A gate may refuse the very first job, so do not read far ahead.
local NONE = {}
local sub = string.sub
local dispatch = {
  horizon = math.huge, -- Jobs due from this place on are still in a schedule, so later ones may not pass.
}

local function read(worker, lane, id, record)
  return lanes.is_resuming(lane) and claims.get(worker, id) or jobs.parse(id, record)
end

local function is_beyond_horizon(lane, place)
  return dispatch.horizon < math.huge and tonumber(place) > dispatch.horizon and not lanes.is_resuming(lane)
    and counts.get("scheduled " .. lane.queue) + counts.get("retrying " .. lane.queue) > 0
end

-- With no gate, no rival and no horizon, nothing can come between a lane's jobs. Returns how many started.
local function start_all(ids, records, rows)
  local text, length = nil, 0
  for index = 1, #ids do
    local record = records[index]
    if not (text and record and sub(record, 1, length) == text) then
      local job = jobs.parse(ids[index], record)
      if not job then
        return index - 1
      end
      text, length = job.text, #job.text
    end
    grants.add(ids[index], text, record, rows[2 * index])
  end
  return #ids
end

-- Start up to `room` jobs from the best lane. Returns how many started, or nil if none may for now.
local function serve(worker, lane, score, rival, room)
  local is_unrivalled = rival == math.huge or lanes.score(lane, space.micros, space.counter + 1) < rival
  local most = is_unrivalled and math.min(room, lane.gate and GATED_LOOKAHEAD or room) or 1
  local records, ids, rows = lanes.peek(lane, most)
  local first = read(worker, lane, ids[1], records[1])
  if is_beyond_horizon(lane, rows[2]) then
    return nil
  elseif not first then
    dispatch.fail_corrupt(lane, rows[1])
    return 0
  elseif first.header.batch and not first.worker then
    return batches.serve(lane, score, first)
  end
  local count, gate, is_oversize
  if lane.gate or first.worker or rival < math.huge or dispatch.horizon < math.huge then
    count, score, gate, is_oversize = dispatch.start_each(worker, lane, score, rival, first, ids, records, rows)
  else
    count = start_all(ids, records, rows)
    score = lanes.score(lane, tonumber(rows[2 * count + 2] or rows[2]), space.next_turn())
  end
  if count > 0 then
    lanes.advance(lane, count, tonumber(rows[2 * count + 2]), score)
  end
  if gate then
    admission.turn_away(lane, score, gate, is_oversize)
  end
  return count
end

local function serve_tree(worker, queue, tree_name, room)
  local count = 0
  while count < room do
    local lane, score, rival = tree.best_lane(tree_name)
    local started = lane and serve(worker, lane, score, rival, room - count)
    if not started then
      break
    end
    count = count + started
  end
  counts.add("running " .. queue, count)
  return count
end

-- Start up to `want` jobs of a queue. A worker that is not `fresh` only resumes its own. Returns how many.
function dispatch.claim(worker, queue, want, fresh)
  local count, side_trees = 0, {}
  queues.stir(queue)
  if (queues.get(queue).trees or NONE)[queue .. "/~" .. worker] then
    count = serve_tree(worker, queue, queue .. "/~" .. worker, math.min(want, queues.room(queue, true)))
  end
  if not fresh then
    return count
  end
  for tree_name in pairs(queues.get(queue).trees or NONE) do
    if redis.call("SISMEMBER", space.prefix .. "tasks:" .. worker, string.sub(tree_name, #queue + 2)) == 1 then
      side_trees[#side_trees + 1] = tree_name
    end
  end
  side_trees[#side_trees + 1] = queue
  for _, tree_name in ipairs(side_trees) do
    count = count + serve_tree(worker, queue, tree_name, math.min(want - count, queues.room(queue)))
  end
  return count
end

-- Loaded on demand (see scripts.py): a job with no limits or options needs nothing below.

function dispatch.fail_corrupt(lane, entry)
  lanes.remove(lane, entry)
  local group = string.match(lane.id, "|~([^|]*)")
  outcomes.fail_corrupt(jobs.salvage(jobs.id_of(entry), { queue = lane.queue, group = group }))
  jobs.flush() -- That may have closed a group, and so enqueued its final job.
end

-- Start jobs one by one, while the lane stays the best and its gates admit them. Returns how many started,
-- the lane's score, and any gate that refused, as admission.refusal does.
function dispatch.start_each(worker, lane, score, rival, first, ids, records, rows)
  for index = 1, #ids do
    local job, place = index == 1 and first or read(worker, lane, ids[index], records[index]), rows[2 * index]
    if index > 1 and (not job or score >= rival or space.has_openings or is_beyond_horizon(lane, place)) then
      return index - 1, score
    elseif lane.gate then
      local gate, is_oversize = admission.refusal(lane, score, job, job.header.gates)
      if gate then
        return index - 1, score, gate, is_oversize
      end
      admission.take(lane, job.header.gates, tonumber(place))
    end
    if job.worker then -- It is resuming, and keeps its claim and the time of its grant.
      claims.save(job, { away = false })
      counts.add("away " .. job.header.queue, -1)
      grants.repeat_claim(job.id, job.text, place)
    else
      grants.add(job.id, job.text, records[index], place)
    end
    score = lanes.score(lane, tonumber(rows[2 * index + 2] or place), space.next_turn())
  end
  return #ids, score
end

return dispatch
