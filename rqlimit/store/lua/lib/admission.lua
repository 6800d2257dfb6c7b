-- Whether a lane's head may start: all of its gates admit it, or it takes none.
--
-- So that a heavy job, or one that needs two busy gates, is not passed for ever, the best lane that a gate has
-- refused has a *hold* on it. Worse lanes must leave room for the holder's cost. A hold that wastes the gate
-- lapses, and each lapse doubles that job's next hold.

local space = require("space")
local jobs = require("jobs")
local gates = require("gates")
local tree = require("tree")
local lanes = require("lanes")

local FIRST_HOLD_MS = 250
local now
local admission = {}

space.on_begin(function()
  now = space.now
end)

-- Only another lane ends a hold. The holder's header has been read already, and would miss the doubling.
local function current_hold(gate, lane)
  local hold = gate.state.hold
  if hold.lane ~= lane.id and hold.lapses_at and hold.lapses_at <= now then
    local holder = jobs.get(hold.job)
    if holder then
      jobs.save(holder, { lapses = hold.lapses + 1 })
      jobs.flush()
    end
    gates.drop_hold(gate)
  end
  return gate.state.hold
end

local function outranks(hold, lane, score)
  if hold.queue == lane.queue then
    return hold.score < score
  end
  return hold.rank < lanes.rank(lane, score)
end

-- When a job that would fit but for a better lane's hold should try again.
local function yield_to(hold, gate, cost)
  local ready = gates.admits_at(gate, cost, hold.cost)
  if ready > now and not hold.lapses_at then
    local holder_ready = gates.admits_at(gate, hold.cost, 0, hold.tat)
    if holder_ready > now then
      return math.min(ready, holder_ready)
    end
    hold.lapses_at = now + FIRST_HOLD_MS * 2 ^ hold.lapses
  end
  return math.min(ready, hold.lapses_at or ready)
end

-- When the gate may admit this lane's head.
local function ready_at(gate, cost, lane, score, job)
  local hold = gate.state.hold and current_hold(gate, lane)
  local is_holder = hold and hold.lane == lane.id
  local ready = gates.admits_at(gate, cost, 0, is_holder and hold.tat)
  if hold and not is_holder and outranks(hold, lane, score) then
    return ready > now and ready or yield_to(hold, gate, cost)
  elseif ready > now and is_holder then
    hold.cost = cost
  elseif ready > now then
    gate.state.hold = {
      lane = lane.id, queue = lane.queue, job = job.id, cost = cost, lapses = job.header.lapses or 0,
      score = score, rank = lanes.rank(lane, score), tat = gate.state.tat,
    }
  end
  return ready
end

-- The narrowest gate that refuses these costs, and whether they are above its whole size.
function admission.refusal(lane, score, job, costs)
  local path = lane.path
  for depth = #path, 1, -1 do
    local gate = path[depth]
    local cost, ready = costs[gate.id] or 0, gates.shut_until(gate)
    if ready <= now then
      if cost > gate.size then
        return gate, true
      end
      ready = ready_at(gate, cost, lane, score, job)
    end
    if ready > now then
      gates.remind(gate, ready)
      return gate, false
    end
  end
end

function admission.turn_away(lane, score, gate, is_oversize)
  if is_oversize then
    lanes.set_aside(lane, gate)
  else
    tree.park(lane, gate, space.digits(score))
  end
end

function admission.take(lane, costs, place)
  local path = lane.path
  for depth = 1, #path do
    local gate = path[depth]
    gates.take(gate, costs[gate.id] or 0, place)
  end
  lanes.drop_holds(lane)
end

return admission
