-- Starting jobs: follow the tree to the best lane, and take from it for as long as it stays the best.

local space = require("space")
local counts = require("counts")
local timers = require("timers")
local queues = require("queues")
local jobs = require("jobs")
local gates = require("gates")
local tree = require("tree")
local lanes = require("lanes")
local admission = require("admission")
local outcomes = require("outcomes")
local claims = require("claims")

local GATED_LOOKAHEAD = 16 -- A gate may refuse the very first job, so do not read far ahead.
local GRANTED = " " .. space.now
local NONE = {}
local held = {} -- id, claim, id, claim, ...
local dispatch = {
  started = {}, -- id, record, place, id, record, place, ...
  horizon = math.huge, -- Jobs due from this place on are still in a schedule, so later ones may not pass.
}

local function start(job, record, place)
  local started, claimed = #dispatch.started, #held
  dispatch.started[started + 1], dispatch.started[started + 2] = job.id, record
  dispatch.started[started + 3] = place
  held[claimed + 1], held[claimed + 2] = job.id, job.text .. place .. GRANTED
end

-- A lane's first `count` records and ids, and the entries and places of one job more.
local function peek(lane, count)
  local rows, ids = redis.call("ZRANGE", lane.key, "0", space.digits(count), "WITHSCORES"), {}
  for index = 1, math.min(count, #rows / 2) do
    ids[index] = jobs.id_of(rows[2 * index - 1])
  end
  return space.bulk("HMGET", jobs.key, ids), ids, rows
end

local function fail_corrupt(lane, entry)
  lanes.remove(lane, entry)
  local group = string.match(lane.id, "|~([^|]*)")
  outcomes.fail_corrupt(jobs.salvage(jobs.id_of(entry), { queue = lane.queue, group = group }))
  jobs.flush() -- That may have closed a group, and so enqueued its final job.
end

local function is_beyond_horizon(lane, place)
  return tonumber(place) > dispatch.horizon
    and counts.get("scheduled " .. lane.queue) + counts.get("retrying " .. lane.queue) > 0
end

-- What a batch costs with one more job: the sum where the task weighs its items, and otherwise the first job's
-- cost. Also whether that is above a gate's whole size.
local function costs_with(lane, costs, job)
  local summed, total, is_oversize = job.header.batch.summed or NONE, {}, false
  for _, gate in ipairs(lane.path) do
    local cost = job.header.gates[gate.id] or 0
    total[gate.id] = summed[gate.name] and (costs[gate.id] or 0) + cost or costs[gate.id] or cost
    is_oversize = is_oversize or total[gate.id] > (gate.size or math.huge)
  end
  return total, is_oversize
end

-- The jobs of the lane's next batch, their costs, their rows, and whether no more could join them.
local function gather(lane, leader)
  local size = leader.header.suspect and 1 or leader.header.batch.size
  local records, ids, rows = peek(lane, size)
  local members, costs = { leader }, costs_with(lane, NONE, leader)
  space.budget = space.budget - #ids / 2
  for index = 2, #ids do
    local job = jobs.parse(ids[index], records[index])
    if not job or job.header.suspect then
      return members, costs, rows, true
    end
    local total, is_oversize = costs_with(lane, costs, job)
    if is_oversize then
      return members, costs, rows, true
    end
    members[index], costs = job, total
  end
  return members, costs, rows, #members == size
end

-- Start one batch, which takes one slot. Returns how many started.
local function serve_batch(lane, score, leader)
  local members, costs, rows, is_full = gather(lane, leader)
  local leaves_at = math.ceil(rows[2] / 1000) + leader.header.batch.wait
  if not is_full and leaves_at > space.now and leader.header.batch.wait > 0 then
    lanes.drop_holds(lane)
    tree.move(lane, nil)
    timers.set("lane " .. lane.id, leaves_at)
    return 0
  end
  local gate, is_oversize = admission.refusal(lane, score, leader, costs)
  if gate then
    admission.turn_away(lane, score, gate, is_oversize)
    return 0
  end
  admission.take(lane, costs, tonumber(rows[2]))
  for index, job in ipairs(members) do
    jobs.edit(job, index == 1 and { took = costs } or { rider = leader.id })
    start(job, job.text .. job.payload, rows[2 * index])
  end
  local head = tonumber(rows[2 * #members + 2])
  lanes.advance(lane, #members, head, head and lanes.score(lane, head, space.next_turn()))
  timers.clear("lane " .. lane.id)
  counts.add("riding " .. lane.queue, #members - 1)
  return 1
end

-- A resuming job keeps its claim, and the time of its grant.
local function resume(job, place)
  claims.save(job, { away = false })
  counts.add("away " .. job.header.queue, -1)
  local started = dispatch.started
  started[#started + 1], started[#started + 2], started[#started + 3] = job.id, job.text, place
end

-- Start up to `room` jobs from the best lane. Returns how many started, or nil if none may for now.
local function serve(worker, lane, score, rival, room)
  local is_gated, is_resuming = lane.gate ~= nil, lanes.is_resuming(lane)
  local is_unrivalled = rival == math.huge or lanes.score(lane, space.micros, space.counter + 1) < rival
  local records, ids, rows = peek(lane, is_unrivalled and math.min(room, is_gated and GATED_LOOKAHEAD or room) or 1)
  if dispatch.horizon < math.huge and not is_resuming and is_beyond_horizon(lane, rows[2]) then
    return nil
  end
  local count, gate, is_oversize = 0, nil, nil
  for index = 1, #ids do
    local job = is_resuming and claims.get(worker, ids[index]) or jobs.parse(ids[index], records[index])
    local place = rows[2 * index]
    if index > 1 and (not job or score >= rival or next(gates.opened)) then
      break
    elseif not job then
      fail_corrupt(lane, rows[1])
      return 0
    elseif job.header.batch and not is_resuming then
      return serve_batch(lane, score, job)
    elseif index > 1 and dispatch.horizon < math.huge and is_beyond_horizon(lane, place) then
      break
    elseif is_gated then
      gate, is_oversize = admission.refusal(lane, score, job, job.header.gates)
      if gate then
        break
      end
      admission.take(lane, job.header.gates, tonumber(place))
    end
    if is_resuming then
      resume(job, place)
    else
      start(job, records[index], place)
    end
    count = index
    -- Only a rival or a gate would notice the turns in between.
    if is_gated or rival < math.huge or index == #ids then
      score = lanes.score(lane, tonumber(rows[2 * index + 2] or place), space.next_turn())
    end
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

function dispatch.record_claims(worker)
  space.bulk("HSET", claims.key(worker), held)
end

return dispatch
