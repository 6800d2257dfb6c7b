-- Act on jobs by id.
--
-- ARGV: action, its argument, then ids.
--       cancel <reason>; drop <reason>, which cancels only a waiting job; priority <n>;
--       retry and purge, for failed jobs.
-- Reply: for each job 1 if the action applied, 0 if not, and -1 if there is no such job. The reply stops short
--        when the script has done its share.
-- Twice: cancel, drop and priority give the same reply. A repeat of retry or purge finds the work done.

local space = require("space")
local jobs = require("jobs")
local waiting = require("waiting")
local outcomes = require("outcomes")
local claims = require("claims")

local action, argument = ARGV[1], ARGV[2]
local actions = {}

function actions.cancel(job)
  return claims.cancel(job, argument)
end

function actions.drop(job)
  return claims.cancel(job, argument, true)
end

function actions.priority(job)
  local place, schedule = waiting.take(job)
  if place or job.header.after then
    jobs.save(job, { priority = tonumber(argument) })
  end
  if place then
    waiting.put(job, place, schedule)
  end
  return place or job.header.after
end

-- A retried job starts afresh, outside the group that has already counted it.
function actions.retry(job)
  local header = job.header
  if not header.failed then
    return false
  end
  outcomes.clear_failure(job)
  local changes = { gates = {} }
  for gate, cost in pairs(header.gates) do
    changes.gates[gate] = string.sub(gate, 1, 1) ~= "~" and cost or nil
  end
  local spent = "failed attempt crashes losses group unique merge stray ran expires_at deferred_at snoozed_at"
  for name in string.gmatch(spent, "%S+") do
    changes[name] = false
  end
  jobs.save(job, changes)
  waiting.put(job, space.take_places(1))
  return true
end

function actions.purge(job)
  if job.header.failed then
    outcomes.clear_failure(job)
    jobs.delete(job)
  end
  return job.header.failed
end

space.allow_when_full()
space.budget = 200
local replies = {}
for index = 3, #ARGV do
  local job = jobs.get(ARGV[index]) or action == "purge" and outcomes.salvage_failed(ARGV[index])
  if job then
    replies[#replies + 1] = actions[action](job) and 1 or 0
  else
    local code = redis.call("GETRANGE", outcomes.prefix .. ARGV[index], 0, 0)
    local is_done = code == "c" and (action == "cancel" or action == "drop")
    replies[#replies + 1] = code == "" and -1 or is_done and 1 or 0
  end
  space.budget = space.budget - 1
  if space.budget <= 0 then
    break
  end
end
space.commit()
return replies
