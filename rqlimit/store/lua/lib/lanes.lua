-- A lane is the jobs that share a queue, a priority and a set of gates, in order of their places.
--
-- Its score in the tree is its priority, then its *turn*: a counter drawn when it is created and after each
-- start. "lanes:<queue>" lists the lanes that have jobs, by the place of their head.

local space = require("space")
local counts = require("counts")
local queues = require("queues")
local jobs = require("jobs")
local gates = require("gates")
local tree = require("tree")

local STRICT = 2 ^ 45 -- room for every turn between two priorities, with scores still exact
local RESUMING_PRIORITY = 101
local digits = space.digits
local ids_by_header = {}
local heads, moved -- by lane: the place of its first job, as text, or false; whether that has changed
local lanes = {}

space.on_begin(function()
  heads, moved = {}, {}
end)

-- The lane in which a job with this header waits.
function lanes.of(header)
  if not ids_by_header[header] then
    local parts = {}
    for gate in pairs(header.gates) do
      parts[#parts + 1] = not header.kept[gate] and gate or nil
    end
    table.sort(parts)
    local tree_name = header.stray and header.queue .. "/" .. header.task or header.queue
    local strand = (header.fair or "") .. (header.batch and "*" .. header.task or "")
    table.insert(parts, 1, tree_name .. "|" .. header.priority .. "|" .. strand)
    space.remember(ids_by_header, header, table.concat(parts, "|"))
  end
  return tree.lane(ids_by_header[header])
end

function lanes.is_resuming(lane)
  return lane.priority == RESUMING_PRIORITY
end

-- `head` is the place of the lane's first job, as a number or as text.
-- With ageing, each interval that the head has waited is worth one priority, and lanes on a level take turns.
function lanes.score(lane, head, turn)
  local aging = queues.get(lane.queue).aging
  if not aging then
    return turn - lane.priority * STRICT
  end
  local interval = aging * 1000
  return (math.floor(head / interval) - lane.priority) * interval + turn % interval
end

local function head_of(lane)
  if heads[lane] == nil then
    heads[lane] = redis.call("ZSCORE", space.prefix .. "lanes:" .. lane.queue, lane.id)
  end
  return tonumber(heads[lane])
end

local function count_jobs(lane, change)
  local total = lane.tree == lane.queue and "queued " or lanes.is_resuming(lane) and "resuming " or "stray "
  counts.add(total .. lane.queue, change)
  local path = lane.path
  for depth = 1, #path do
    local state = path[depth].state
    state.queued = state.queued + change
  end
end

local function count_lane(lane, change)
  if change > 0 then
    tree.plant(lane)
  else
    tree.uproot(lane)
  end
  for _, gate in ipairs(lane.path) do
    gate.state.lanes = gate.state.lanes + change
    if change < 0 and gate.state.oversize then
      redis.call("SREM", space.prefix .. "oversize:" .. gate.id, lane.id)
    end
  end
  if lane.tree ~= lane.queue then
    queues.count_side_lane(lane.queue, lane.tree, change)
  end
end

local function set_head(lane, place)
  heads[lane], moved[lane] = place or false, true
  if not place then
    count_lane(lane, -1)
  end
end

-- Add jobs, given as place, entry, place, entry, ... with the earliest first.
function lanes.push(lane, rows, batch)
  local head, place, count = head_of(lane), tonumber(rows[1]), #rows / 2
  space.bulk("ZADD", lane.key, rows)
  count_jobs(lane, count)
  if not head then
    count_lane(lane, 1)
    set_head(lane, rows[1])
    tree.move(lane, digits(lanes.score(lane, place, space.next_turn())))
    queues.stir(lane.queue)
  elseif place <= head then
    set_head(lane, rows[1])
    lanes.refile(lane)
  elseif batch then
    local length = redis.call("ZCARD", lane.key)
    if length >= batch.size and length - count < batch.size then
      lanes.refile(lane)
    end
  end
end

-- A lane's first `count` records and ids, and the entries and places of one job more.
function lanes.peek(lane, count)
  local rows, ids, id_of = redis.call("ZRANGE", lane.key, "0", digits(count), "WITHSCORES"), {}, jobs.id_of
  for index = 1, rows[2 * count] and count or #rows / 2 do
    ids[index] = id_of(rows[2 * index - 1])
  end
  return space.bulk("HMGET", jobs.key, ids), ids, rows
end

-- The first `count` jobs of one of the best lanes have started. It now has this head, as text, and score.
function lanes.advance(lane, count, head, score)
  redis.call("ZREMRANGEBYRANK", lane.key, "0", digits(count - 1))
  count_jobs(lane, -count)
  set_head(lane, head)
  if head then
    tree.move_later(lane, digits(score))
  else
    tree.move(lane, nil)
  end
end

-- The lane in which a running job that gave up its slots waits to get them back.
function lanes.resuming(header, worker)
  local group = header.group and "|~" .. header.group or ""
  return tree.lane(header.queue .. "/~" .. worker .. "|" .. RESUMING_PRIORITY .. "|" .. group)
end

local function turn_of(lane, score)
  local aging = queues.get(lane.queue).aging
  return space.counter - (space.counter - score) % (aging and aging * 1000 or STRICT)
end

-- A score that means the same in every queue, with or without ageing.
function lanes.rank(lane, score)
  return turn_of(lane, score) - lane.priority * STRICT
end

function lanes.drop_holds(lane)
  local path = lane.path
  for depth = 1, #path do
    local hold = path[depth].state.hold
    if hold and hold.lane == lane.id then
      gates.drop_hold(path[depth])
    end
  end
end

-- File a lane afresh, keeping its turn: what was decided about it or its old head no longer stands.
function lanes.refile(lane, with_new_turn)
  local score, head = tree.lift(lane), head_of(lane)
  local turn = score and not with_new_turn and turn_of(lane, score) or space.next_turn()
  tree.move(lane, head and lanes.score(lane, head, turn))
  lanes.drop_holds(lane)
  for _, gate in ipairs(lane.path) do
    gates.open(gate)
  end
  queues.stir(lane.queue)
end

function lanes.add(job, place)
  lanes.push(lanes.of(job.header), { digits(place), jobs.entry(job) }, job.header.batch)
end

-- Take one job out of line. Returns its place, or nil if it was not there.
function lanes.remove(lane, entry)
  local place = tonumber(redis.call("ZSCORE", lane.key, entry))
  if place then
    redis.call("ZREM", lane.key, entry)
    count_jobs(lane, -1)
    if place <= head_of(lane) then
      set_head(lane, redis.call("ZRANGE", lane.key, "0", "0", "WITHSCORES")[2])
      lanes.refile(lane)
    end
    queues.stir(lane.queue) -- A resuming job had a slot of the queue reserved.
  end
  return place
end

-- Set a lane aside until its gate is resized, because its head costs more than the gate's whole size.
function lanes.set_aside(lane, gate)
  gate.state.oversize = true
  redis.call("SADD", space.prefix .. "oversize:" .. gate.id, lane.id)
  lanes.drop_holds(lane)
  tree.move(lane, nil)
end

space.on_commit("lanes", function()
  if not next(moved) then
    return
  end
  local alive, gone = {}, {}
  for lane in pairs(moved) do
    local list = space.slot(heads[lane] and alive or gone, lane.queue)
    list[#list + 1] = heads[lane] or nil
    list[#list + 1] = lane.id
  end
  for queue, list in pairs(alive) do
    space.bulk("ZADD", space.prefix .. "lanes:" .. queue, list)
  end
  for queue, list in pairs(gone) do
    space.bulk("ZREM", space.prefix .. "lanes:" .. queue, list)
  end
end)

return lanes
