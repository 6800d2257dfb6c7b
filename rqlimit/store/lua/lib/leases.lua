-- Leases. A worker owns its claims for as long as it has an entry in "exchanges", its last exchange's number.

local space = require("space")
local jobs = require("jobs")
local tree = require("tree")
local lanes = require("lanes")
local outcomes = require("outcomes")
local claims = require("claims")
local crashes = require("crashes")

local LEASES, EXCHANGES = space.prefix .. "leases", space.prefix .. "exchanges"
local leases = { key = LEASES, exchanges = EXCHANGES, workers = space.prefix .. "workers" }

local function hand_back(job, ending, cause, is_alone)
  if claims.finish(job) then
    return
  elseif job.header.permit then
    local asked_again = jobs.get(job.id)
    outcomes.conclude(job, "c", "")
    if asked_again and asked_again.header.queue ~= job.header.queue then
      jobs.save(asked_again)
    end
  elseif ending == "stopped" then
    claims.requeue(job, { ran = true })
  elseif ending == "crashed" and is_alone then
    crashes.blame(job, cause)
  else
    crashes.suspect(job, ending == "crashed")
  end
end

-- Withdraw what the worker's calls of `acquire` were waiting for. Returns whether there was any.
local function withdraw_permits(worker)
  local lane_ids = redis.call("ZRANGE", space.prefix .. "lanes:~" .. worker, 0, 99)
  for _, id in ipairs(lane_ids) do
    local lane = tree.lane(id)
    for _, entry in ipairs(redis.call("ZRANGE", lane.key, 0, math.max(0, math.floor(space.budget)))) do
      space.budget = space.budget - 1
      lanes.remove(lane, entry)
      local permit = jobs.get(entry) or jobs.salvage(entry, { queue = lane.queue })
      if permit.header.queue == lane.queue then -- or else it has been asked for again, under a new lease
        jobs.delete(permit)
      end
    end
  end
  return #lane_ids > 0
end

-- End a lease that was "stopped", "crashed" or "lost", and hand back a bounded number of its jobs.
-- Returns whether that was all of them.
function leases.revoke(worker, ending, cause)
  local held = claims.key(worker)
  local is_first_call = redis.call("HDEL", EXCHANGES, worker) == 1
  local is_alone = is_first_call and redis.call("HLEN", held) == 2 -- with the padding
  redis.call("HDEL", held, claims.PADDING)
  redis.call("ZADD", LEASES, "XX", 0, worker) -- so that others finish this, should the caller die
  local rows = redis.call("HRANDFIELD", held, math.max(1, math.floor(space.budget)), "WITHVALUES")
  for index = 1, #rows, 2 do
    space.budget = space.budget - 1
    hand_back(claims.parse(worker, rows[index], rows[index + 1]), ending, cause, is_alone)
  end
  if withdraw_permits(worker) or redis.call("EXISTS", held) == 1 then
    return false
  end
  redis.call("ZREM", LEASES, worker)
  redis.call("HDEL", leases.workers, worker)
  redis.call("DEL", claims.cancels_key(worker), space.prefix .. "tasks:" .. worker)
  redis.call("DEL", space.prefix .. "wake:~" .. worker)
  if space.keeper == worker then
    space.keeper, space.due_moved = "", true
  end
  return true
end

return leases
