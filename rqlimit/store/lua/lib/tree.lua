-- The tree that finds the next lane to serve without looking at blocked ones.
--
-- A lane's gates, most shared first, are its path. Every gate but the last is a node, and the lane hangs
-- beneath. Nodes and lanes are *branches*: members of their parent's sorted set, where a node has its best
-- child's score. A branch whose gate refuses a job is *parked* among that gate's waiters, with everything
-- under it. A gate that may have room again is *open*: it stands in the root for its best waiter.
--
-- Members are "L<lane>", "N<tree>|<gate>|..." and, in a root, "G<gate>".

local space = require("space")
local openings = require("openings")
local gates = require("gates")

local PATHS = space.prefix .. "paths"
local BRANCH = space.prefix .. "branch:"
local NO_GATES = {}
local branches = {}
local tree = {}

-- Hang a branch under "<tree>" or "<tree>|<gate>|...".
local function attach(branch, under)
  branch.home = BRANCH .. under
  branch.parent = string.find(under, "|", 1, true) and tree.node(under)
  branches[branch.name] = branch
  return branch
end

-- The lane "<tree>|<priority>|<strand>|<gate>|...", whether or not it has jobs.
function tree.lane(id)
  local lane = branches["L" .. id]
  if lane then
    return lane
  end
  local tree_name, priority, gate_list = string.match(id, "^([^|]*)|([^|]*)|[^|]*(.*)$")
  local path, under = NO_GATES, tree_name
  if string.find(gate_list, "|", 2, true) then
    path = tree.path_of(id, gate_list)
  elseif gate_list ~= "" then
    path = { gates.get(string.sub(gate_list, 2)) }
  end
  for depth = 1, #path - 1 do
    under = under .. "|" .. path[depth].id
  end
  return attach({
    id = id, name = "L" .. id, key = space.prefix .. "lane:" .. id, priority = tonumber(priority),
    tree = tree_name, queue = string.match(tree_name, "^[^/]*"), path = path, gate = path[#path],
    home = nil, parent = nil, head = nil,
  }, under)
end

-- Put a branch that is not parked under its parent, or with no score take it out, and go on upwards.
function tree.move(branch, score)
  if score then
    redis.call("ZADD", branch.home, score, branch.name)
  else
    redis.call("ZREM", branch.home, branch.name)
  end
  if branch.parent then
    tree.rescore(branch.parent, branch.home)
  end
end

-- Follow the best scores to a lane. Returns it, its score and its closest rival's; or nothing, when the tree
-- is empty or the budget is spent.
function tree.best_lane(tree_name)
  if space.has_openings then
    openings.apply()
  end
  local node, rival = tree_name, math.huge
  while space.budget > 0 do
    space.budget = space.budget - 1
    local rows = redis.call("ZRANGE", BRANCH .. node, "0", "1", "WITHSCORES")
    if not rows[1] then
      return
    end
    local kind, id = string.sub(rows[1], 1, 1), string.sub(rows[1], 2)
    if kind == "G" then
      tree.unpark_best_waiter(gates.get(id), tree_name)
    else
      rival = math.min(rival, tonumber(rows[4]) or rival)
      if kind == "L" then
        return tree.lane(id), tonumber(rows[2]), rival
      end
      node = id
    end
  end
end

-- Loaded on demand (see scripts.py): a job with no limits or options needs nothing below.

local function best_of(key)
  local best = redis.call("ZRANGE", key, "0", "0", "WITHSCORES")
  return best[2], best[1]
end

function tree.node(path)
  if branches["N" .. path] then
    return branches["N" .. path]
  end
  local under, gate = string.match(path, "^(.*)|([^|]*)$")
  return attach({ name = "N" .. path, tree = string.match(path, "^[^|]*"), gate = gates.get(gate) }, under)
end

local function most_shared_first(a, b)
  if a.state.lanes ~= b.state.lanes then
    return a.state.lanes > b.state.lanes
  end
  return a.id < b.id
end

function tree.path_of(lane_id, gate_list)
  local stored, path = redis.call("HGET", PATHS, lane_id), {}
  for gate in string.gmatch(stored or gate_list, "[^|]+") do
    path[#path + 1] = gates.get(gate)
  end
  if not stored then
    table.sort(path, most_shared_first)
  end
  return path
end

-- A lane keeps the path that it was created with. Only one with several gates has a choice.
function tree.remember_path(lane, is_alive)
  if is_alive then
    redis.call("HSET", PATHS, lane.id, string.match(lane.parent.name, "|.*") .. "|" .. lane.gate.id)
  else
    redis.call("HDEL", PATHS, lane.id)
  end
end

local function parked_score(branch)
  local trees = branch.gate and branch.gate.state.trees
  return trees and trees[branch.tree]
    and redis.call("ZSCORE", openings.waiters_key(branch.gate, branch.tree), branch.name)
end

-- Take a branch from its gate's waiters. Returns the next waiter's score.
local function leave_waiters(branch)
  local gate = branch.gate
  local waiters = openings.waiters_key(gate, branch.tree)
  redis.call("ZREM", waiters, branch.name)
  local next_score = best_of(waiters)
  if not next_score then
    gate.state.trees[branch.tree] = nil
    gate.state.trees = next(gate.state.trees) and gate.state.trees or nil
    redis.call("ZREM", BRANCH .. branch.tree, "G" .. gate.id)
  end
  return next_score
end

-- A node's children have changed. If its score has too, it is no longer parked.
function tree.rescore(node, children_key)
  local best, parked = best_of(children_key), parked_score(node)
  if parked and parked == best then
    return
  elseif parked then
    leave_waiters(node)
  end
  tree.move(node, best)
end

-- Unpark a lane, wherever it is. Returns its score, unless it had been set aside.
function tree.lift(lane)
  local parked = parked_score(lane)
  if parked then
    leave_waiters(lane)
  end
  return tonumber(parked or redis.call("ZSCORE", lane.home, lane.name))
end

-- Park the branch of the gate that refused a lane.
function tree.park(lane, gate, score)
  local branch = lane
  while branch.gate ~= gate do
    branch = branch.parent
  end
  redis.call("ZADD", openings.waiters_key(gate, lane.tree), score, branch.name)
  if gate.state.trees and gate.state.trees[lane.tree] then
    redis.call("ZREM", BRANCH .. lane.tree, "G" .. gate.id)
  end
  space.slot(gate.state, "trees")[lane.tree] = true
  tree.move(branch, nil)
end

-- The gate stays in the root until it refuses a job or has no waiters, so no wake-up is lost on a waiter
-- that turns out to be blocked elsewhere.
function tree.unpark_best_waiter(gate, tree_name)
  local score, name = best_of(openings.waiters_key(gate, tree_name))
  local id = string.sub(name, 2)
  local branch = string.sub(name, 1, 1) == "L" and tree.lane(id) or tree.node(id)
  local next_score = leave_waiters(branch)
  if next_score then
    redis.call("ZADD", BRANCH .. tree_name, next_score, "G" .. gate.id)
  end
  tree.move(branch, score)
end

return tree
