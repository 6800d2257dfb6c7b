-- Starting jobs: follow the tree to the best lane, and take from it for as long as it stays the best.

local space = require("space")
local counts = require("counts")
local queues = require("queues")
local jobs = require("jobs")
local openings = require("openings")
local tree = require("tree")
local lanes = require("lanes")
local admission = require("admission")
local outcomes = require("outcomes")
local claims = require("claims")
local grants = require("grants")
local batches = require("batches")

local GATED_LOOKAHEAD = 16 -- A gate may refuse the very first job, so do not read far ahead.
local NONE = {}
local huge, sub = math.huge, string.sub
local worker
local horizon -- Jobs due from this place on are still in a schedule, so later ones may not pass.
local dispatch = {}

local function read(lane, id, record)
  return lane.tree ~= lane.queue and lanes.is_resuming(lane) and claims.get(worker, id) or jobs.parse(id, record)
end

local function is_beyond_horizon(lane, place)
  return tonumber(place) > horizon and not lanes.is_resuming(lane)
    and counts.get("scheduled " .. lane.queue) + counts.get("retrying " .. lane.queue) > 0
end

local function fail_corrupt(lane, entry)
  lanes.remove(lane, entry)
  local group = string.match(lane.id, "|~([^|]*)")
  outcomes.fail_corrupt(jobs.salvage(jobs.id_of(entry), { queue = lane.queue, group = group }))
  jobs.flush() -- That may have closed a group, and so enqueued its final job.
end

-- With no gate, no rival and no horizon, nothing can come between a lane's jobs. Returns how many started.
local function start_all(ids, records, rows)
  local line, header, text, length
  for index = 1, #ids do
    local record = records[index]
    if not (line and record and sub(record, 1, length) == line) then
      header, text, length = jobs.header_of(record)
      if not header then
        return index - 1
      end
      line = sub(record, 1, length)
    end
    grants.add(ids[index], text, sub(record, length + 1), rows[2 * index])
  end
  return #ids
end

-- Start jobs one by one, while the lane stays the best and its gates admit them. Returns how many started,
-- the lane's score, and any gate that refused, as admission.refusal does.
local function start_each(lane, score, rival, first, ids, records, rows)
  for index = 1, #ids do
    local job, place = index == 1 and first or read(lane, ids[index], records[index]), rows[2 * index]
    if index > 1 and (not job or score >= rival or openings.pending or horizon and is_beyond_horizon(lane, place)) then
      return index - 1, score
    elseif lane.is_gated then
      local costs = job.header.gates
      local gate, is_oversize = admission.refusal(lane, score, job, costs)
      if gate then
        return index - 1, score, gate, is_oversize
      end
      admission.take(lane, costs, place)
    end
    if job.worker then -- It is resuming, and keeps its claim and the time of its grant.
      claims.save(job, { away = false })
      counts.add("away " .. job.header.queue, -1)
      grants.repeat_claim(job.id, job.text, place)
    else
      grants.add(job.id, job.text, job.payload, place)
    end
    score = lanes.score(lane, rows[2 * index + 2] or place, space.next_turn())
  end
  return #ids, score
end

-- Start up to `room` jobs from the best lane. Returns how many started, or nil if none may for now; and, if
-- nothing else in the tree has changed, the lane's new score.
local function serve(lane, score, rival, room)
  local is_unrivalled = rival == huge or lanes.score(lane, space.micros, space.counter + 1) < rival
  local most = is_unrivalled and math.min(room, lane.is_gated and GATED_LOOKAHEAD or room) or 1
  local records, ids, rows = lanes.peek(lane, most)
  local first = read(lane, ids[1], records[1])
  if horizon and is_beyond_horizon(lane, rows[2]) then
    return nil
  elseif not first then
    fail_corrupt(lane, rows[1])
    return 0
  elseif first.header.batch and not first.worker then
    return batches.serve(lane, score, first)
  end
  local count, gate, is_oversize
  if lane.is_gated or first.worker or rival < huge or horizon then
    count, score, gate, is_oversize = start_each(lane, score, rival, first, ids, records, rows)
  else
    count = start_all(ids, records, rows)
    score = lanes.score(lane, rows[2 * count + 2] or rows[2], space.next_turn())
  end
  local head = rows[2 * count + 2]
  if count > 0 then
    lanes.advance(lane, count, head, score)
  end
  if gate then
    admission.turn_away(lane, score, gate, is_oversize)
  end
  return count, not gate and not openings.pending and (head and score or huge)
end

-- Serve lanes in the order of their scores, for as long as each is the best. Returns how many jobs started and
-- how many lanes were served, which is none if no more jobs may start for now.
local function serve_in_turn(best, scores, room)
  local count, best_served = 0, huge
  for index = 1, #best do
    local rival = scores[index + 1] < best_served and scores[index + 1] or best_served
    local started, score = serve(best[index], scores[index], rival, room - count)
    if not started then
      return count, 0
    end
    count, best_served = count + started, score and score < best_served and score or best_served
    if not score or count >= room or best_served <= scores[index + 1] then
      return count, index
    end
    space.budget = space.budget - 1
  end
  return count, #best
end

-- Each look at the tree asks for twice as many lanes as the last one served, so little is read in vain.
local function serve_tree(queue, tree_name, room)
  local count, most = 0, 1
  while count < room and most > 0 do
    local best, scores = tree.best_lanes(tree_name, math.min(most, room - count))
    if not best then
      break
    end
    local started, served = serve_in_turn(best, scores, room - count)
    count, most = count + started, math.min(2 * served, math.ceil(space.budget / (1 + #best[1].path)))
  end
  counts.add("running " .. queue, count)
  return count
end

-- Say who claims in this call, and the place of the first due job that is still in a schedule, if any.
function dispatch.begin(claiming_worker, first_left_behind)
  worker, horizon = claiming_worker, first_left_behind
end

-- Start up to `want` jobs of a queue. A worker that is not `fresh` only resumes its own. Returns how many.
function dispatch.claim(queue, want, fresh)
  local count, side_trees, own_tree = 0, queues.get(queue).trees or NONE, queue .. "/~" .. worker
  queues.stir(queue)
  if side_trees[own_tree] then
    count = serve_tree(queue, own_tree, math.min(want, queues.room(queue, true)))
  end
  if not fresh then
    return count
  end
  local tree_names = {}
  for tree_name in pairs(side_trees) do
    if redis.call("SISMEMBER", space.prefix .. "tasks:" .. worker, sub(tree_name, #queue + 2)) == 1 then
      tree_names[#tree_names + 1] = tree_name
    end
  end
  tree_names[#tree_names + 1] = queue
  for _, tree_name in ipairs(tree_names) do
    count = count + serve_tree(queue, tree_name, math.min(want - count, queues.room(queue)))
  end
  return count
end

return dispatch
