-- A queue's settings and semaphore, and waking its workers.
--
-- A queue's lanes hang in the tree named after it. It may have side trees that only some workers serve:
-- "<queue>/<task>" for jobs that a worker did not know, and "<queue>/~<worker>" for jobs that have waited
-- inside that worker and want their slots back.

local space = require("space")
local counts = require("counts")

local QUEUES = space.prefix .. "queues"
local NONE = {}
local cache, stirred
local queues = {}

space.on_begin(function()
  cache, stirred = {}, {}
end)

-- {size, aging, paused, trees}, all optional. `trees` counts the lanes of each side tree.
function queues.get(name)
  if not cache[name] then
    local text = redis.call("HGET", QUEUES, name)
    cache[name] = text and cjson.decode(text) or {}
  end
  return cache[name]
end

-- How many more jobs may start. Jobs that are resuming go first, even in a paused queue.
function queues.room(name, resuming)
  local queue = queues.get(name)
  if queue.paused and not resuming then
    return 0
  elseif not queue.size then
    return math.huge
  end
  return queue.size - counts.get("running " .. name) - (resuming and 0 or counts.get("resuming " .. name))
end

function queues.ring(name)
  redis.call("ZADD", space.prefix .. "wake:" .. name, "0", "")
end

-- Note that a queue may have a job to start.
function queues.stir(name)
  stirred[name] = true
end

function queues.save(name)
  if next(cache[name]) then
    redis.call("HSET", QUEUES, name, cjson.encode(cache[name]))
  else
    redis.call("HDEL", QUEUES, name)
  end
end

function queues.count_side_lane(name, tree, change)
  local queue = queues.get(name)
  local trees = queue.trees or {}
  local lanes = (trees[tree] or 0) + change
  trees[tree] = lanes > 0 and lanes or nil
  queue.trees = next(trees) and trees or nil
  queues.save(name)
end

local function has_branches(tree)
  return redis.call("EXISTS", space.prefix .. "branch:" .. tree) == 1
end

-- One token wakes one worker, which leaves another if it leaves work behind. So there is no herd.
space.on_commit("queues", function()
  for name in pairs(stirred) do
    if has_branches(name) and queues.room(name) > 0 then
      queues.ring(name)
    else
      redis.call("DEL", space.prefix .. "wake:" .. name)
    end
    for tree in pairs(queues.get(name).trees or NONE) do
      local worker = string.match(tree, "/(~.*)")
      if worker and has_branches(tree) and queues.room(name, true) > 0 then
        queues.ring(worker)
      end
    end
  end
end)

return queues
