-- Batches: jobs of one lane that start together, in one slot, and take their limits once.

local space = require("space")
local counts = require("counts")
local timers = require("timers")
local jobs = require("jobs")
local tree = require("tree")
local lanes = require("lanes")
local admission = require("admission")
local grants = require("grants")

local NONE = {}
local batches = {}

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
  local records, ids, rows = lanes.peek(lane, size)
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
function batches.serve(lane, score, leader)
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
  admission.take(lane, costs, rows[2])
  grants.add(leader.id, jobs.edit(leader, { took = costs }).text, leader.payload, rows[2])
  local rider_texts = {} -- by the header that riders were enqueued with, which is mostly the same
  for index = 2, #members do
    local job, header = members[index], members[index].header
    rider_texts[header] = rider_texts[header] or jobs.edit(job, { rider = leader.id }).text
    grants.add(job.id, rider_texts[header], job.payload, rows[2 * index])
  end
  local head = rows[2 * #members + 2]
  lanes.advance(lane, #members, head, head and lanes.score(lane, head, space.next_turn()))
  timers.clear("lane " .. lane.id)
  counts.add("riding " .. lane.queue, #members - 1)
  return 1
end

return batches
