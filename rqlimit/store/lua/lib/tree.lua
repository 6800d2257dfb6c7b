-- The tree that finds the next lane to serve without looking at blocked ones.
--
-- A lane's gates, most shared first, are its path. Those that it shared with other lanes when it was created,
-- except the last, are nodes, and the lane hangs beneath. Nodes and lanes are *branches*: members of their
-- parent's sorted set, where a node has its best child's score. When a gate refuses a job, its node, or else the
-- lane, is *parked* among that gate's waiters, with everything under it. A gate that may have room again is
-- *open*: it stands in the root for its best waiter.
--
-- Members are "L<lane>", "N<tree>|<gate>|..." and, in a root, "G<gate>". "paths" has each lane's parent node.

local space = require("space")
local openings = require("openings")
local gates = require("gates")

local PATHS = space.prefix .. "paths"
local BRANCH = space.prefix .. "branch:"
local LANE, OPEN_GATE = string.byte("LG", 1, 2)
local byte, sub = string.byte, string.sub

local known = {} -- lanes and nodes, by name
local current -- the lanes whose gates and parent this call has read
local moved, moves -- the first of some sibling lanes whose new scores are unwritten; score, name, ...
local tree = {}

space.on_begin(function()
  current, moved = {}, nil
end)

-- The node "N<tree>|<gate>|...". Its gate is read with the lanes beneath, or when it is unparked.
local function node_named(name)
  if not known[name] then
    local tree_name, above, gate = string.match(name, "^N([^|]*)(.*)|([^|]*)$")
    space.remember(known, name, {
      name = name, key = BRANCH .. sub(name, 2), tree = tree_name, path = { gates.named(gate) },
      parent = above ~= "" and node_named("N" .. tree_name .. above), root = BRANCH .. tree_name,
    })
  end
  return known[name]
end

-- The lane "L<tree>|<priority>|<strand>|<gate>|...", with nothing read yet.
local function lane_named(name)
  local id = sub(name, 2)
  local tree_name, priority, gate_list = string.match(id, "^([^|]*)|([^|]*)|[^|]*(.*)$")
  local path = {}
  for gate in string.gmatch(gate_list, "[^|]+") do
    path[#path + 1] = gates.named(gate)
  end
  return space.remember(known, name, {
    id = id, name = name, key = space.prefix .. "lane:" .. id, priority = tonumber(priority), tree = tree_name,
    queue = string.match(tree_name, "^[^/]*"), path = path, is_gated = path[1] ~= nil,
    parent = false, root = BRANCH .. tree_name,
  })
end

-- Hang a lane under a node, or with none in the root.
local function hang(lane, parent)
  current[lane] = true
  if lane.parent == parent then
    return
  end
  local depths, node = {}, parent
  while node do
    depths[node.path[1]], node = #node.name, node.parent
  end
  table.sort(lane.path, function(a, b)
    return depths[a] ~= depths[b] and (depths[a] or math.huge) < (depths[b] or math.huge)
      or depths[a] == depths[b] and a.id < b.id
  end)
  lane.parent = parent
end

-- The lane with this id, whether or not it has jobs.
function tree.lane(id)
  local name = "L" .. id
  local lane = known[name] or lane_named(name)
  if not current[lane] then
    local parent = lane.path[2] and redis.call("HGET", PATHS, id)
    hang(lane, parent and node_named(parent) or false)
    gates.read(lane.path)
  end
  return lane
end

local function most_shared_first(a, b)
  if a.state.lanes ~= b.state.lanes then
    return a.state.lanes > b.state.lanes
  end
  return a.id < b.id
end

-- Choose the nodes of a lane that gets its first job. It keeps them for as long as it has any.
function tree.plant(lane)
  if not lane.path[2] then
    return
  end
  local path, nodes = { unpack(lane.path) }, ""
  table.sort(path, most_shared_first)
  for depth = 1, #path - 1 do
    nodes = path[depth].state.lanes > 0 and nodes .. "|" .. path[depth].id or nodes
  end
  hang(lane, nodes ~= "" and node_named("N" .. lane.tree .. nodes))
  if lane.parent then
    redis.call("HSET", PATHS, lane.id, lane.parent.name)
  end
end

function tree.uproot(lane)
  if lane.parent then
    redis.call("HDEL", PATHS, lane.id)
  end
end

local function home_of(branch)
  return branch.parent and branch.parent.key or branch.root
end

local function best_of(key)
  local best = redis.call("ZRANGE", key, "0", "0", "WITHSCORES")
  return best[2], best[1]
end

-- A parked branch's score, and the gate at which it waits.
local function find_parked(branch)
  for _, gate in ipairs(branch.path) do
    local trees = gate.state.trees
    local score = trees and trees[branch.tree]
      and redis.call("ZSCORE", openings.waiters_key(gate, branch.tree), branch.name)
    if score then
      return score, gate
    end
  end
end

-- Take a branch from a gate's waiters. Returns the next waiter's score.
local function leave_waiters(branch, gate)
  local waiters = openings.waiters_key(gate, branch.tree)
  redis.call("ZREM", waiters, branch.name)
  local next_score = best_of(waiters)
  if not next_score then
    gate.state.trees[branch.tree] = nil
    gate.state.trees = next(gate.state.trees) and gate.state.trees or nil
    redis.call("ZREM", branch.root, "G" .. gate.id)
  end
  return next_score
end

-- A node's children have changed. If its score has too, it is no longer parked.
local function rescore(node)
  local best, parked, gate = best_of(node.key), find_parked(node)
  if parked and parked == best then
    return
  elseif parked then
    leave_waiters(node, gate)
  end
  tree.move(node, best)
end

local function write_moves()
  local parent, home = moved.parent, home_of(moved)
  moved = nil
  space.bulk("ZADD", home, moves)
  if parent then
    rescore(parent)
  end
end

-- Write what tree.move_later has put off. All that reads or changes a branch begins with this.
local function settle()
  if moved then
    write_moves()
  end
end

space.on_commit("tree", settle)

-- Put a branch that is not parked under its parent, or with no score take it out, and go on upwards.
function tree.move(branch, score)
  settle()
  if score then
    redis.call("ZADD", home_of(branch), score, branch.name)
  else
    redis.call("ZREM", home_of(branch), branch.name)
  end
  if branch.parent then
    rescore(branch.parent)
  end
end

-- tree.move for lanes that one call of tree.best_lanes gave, so that they are written together.
function tree.move_later(lane, score)
  if not moved then
    moved, moves = lane, {}
  end
  local count = #moves
  moves[count + 1], moves[count + 2] = score, lane.name
end

-- Unpark a lane, wherever it is. Returns its score, unless it had been set aside.
function tree.lift(lane)
  settle()
  local parked, gate = find_parked(lane)
  if parked then
    leave_waiters(lane, gate)
  end
  return tonumber(parked or redis.call("ZSCORE", home_of(lane), lane.name))
end

-- Park the branch of the gate that refused a lane.
function tree.park(lane, gate, score)
  settle()
  local node = lane.parent
  while node and node.path[1] ~= gate do
    node = node.parent
  end
  local branch = node or lane
  redis.call("ZADD", openings.waiters_key(gate, lane.tree), score, branch.name)
  if gate.state.trees and gate.state.trees[lane.tree] then
    redis.call("ZREM", lane.root, "G" .. gate.id)
  end
  space.slot(gate.state, "trees")[lane.tree] = true
  tree.move(branch, nil)
end

-- The gate stays in the root until it refuses a job or has no waiters, so no wake-up is lost on a waiter
-- that turns out to be blocked elsewhere.
local function unpark_best_waiter(gate, tree_name)
  local score, name = best_of(openings.waiters_key(gate, tree_name))
  local branch = byte(name) == LANE and tree.lane(sub(name, 2)) or node_named(name)
  local node = branch.parent
  while node do
    gates.read(node.path)
    node = node.parent
  end
  local next_score = leave_waiters(branch, gate)
  if next_score then
    redis.call("ZADD", branch.root, next_score, "G" .. gate.id)
  end
  tree.move(branch, score)
end

-- The lanes at the front of a node's children, for as long as they are better than `rival`.
local function leading_lanes(node, rows, most, rival)
  local lanes, scores, their_gates, gate_count = {}, { tonumber(rows[2]) }, {}, 0
  for index = 1, most do
    local name = rows[2 * index - 1]
    local lane, next_score = known[name] or lane_named(name), tonumber(rows[2 * index + 2]) or rival
    local path = lane.path
    hang(lane, node)
    for depth = 1, #path do
      their_gates[gate_count + depth] = path[depth]
    end
    lanes[index], scores[index + 1], gate_count = lane, next_score < rival and next_score or rival, gate_count + #path
    if next_score >= rival or byte(rows[2 * index + 1]) ~= LANE then
      break
    end
  end
  gates.read(their_gates)
  return lanes, scores
end

-- Follow the best scores to a lane. Returns it and the siblings that come next, `most` in all; and their
-- scores, with that of the best other branch after them. Nothing when the tree is empty or the budget is spent.
function tree.best_lanes(tree_name, most)
  settle()
  openings.apply()
  local node, rival = false, math.huge
  while space.budget > 0 do
    local rows = redis.call("ZRANGE", node and node.key or BRANCH .. tree_name, "0", space.digits(most), "WITHSCORES")
    local name = rows[1]
    space.budget = space.budget - 1
    if not name then
      return
    elseif byte(name) == LANE then
      return leading_lanes(node, rows, most, rival)
    elseif byte(name) == OPEN_GATE then
      unpark_best_waiter(gates.get(sub(name, 2)), tree_name)
    else
      node, rival = node_named(name), math.min(rival, tonumber(rows[4]) or rival)
    end
  end
end

return tree
