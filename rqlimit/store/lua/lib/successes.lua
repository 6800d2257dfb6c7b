-- Successes, the commonest report. Neighbours that have one header are concluded together.

local space = require("space")
local jobs = require("jobs")
local gates = require("gates")
local outcomes = require("outcomes")
local claims = require("claims")

local sub = string.sub
local successes = {}

-- The index of the last of the claims from `first` on that begin with this header.
local function last_alike(texts, first, header_text)
  local last, length = first, #header_text
  while texts[last + 1] and sub(texts[last + 1], 1, length) == header_text do
    last = last + 1
  end
  return last
end

-- The first job of each run of alike claims, with the run's `first` and `last` index. Reads all of their gates.
local function find_runs(worker, ids, has_cancels)
  local texts = space.bulk("HMGET", claims.key(worker), ids)
  local runs, their_gates, first = {}, {}, 1
  while first <= #ids do
    local job, last = claims.parse(worker, ids[first], texts[first]), first
    if job then
      last = not has_cancels and outcomes.is_plain(job.header) and last_alike(texts, first, job.text) or first
      runs[#runs + 1], job.first, job.last = job, first, last
      for id in pairs(job.header.gates) do
        their_gates[#their_gates + 1] = gates.named(id)
      end
    end
    first = last + 1
  end
  gates.read(their_gates)
  return runs
end

local function conclude_alike(job, ids, results)
  claims.release(job, job.last - job.first + 1)
  if outcomes.is_plain(job.header) then -- Releasing an ordered gate changes the header.
    return outcomes.succeed_all(job.header, ids, results, job.first, job.last)
  end
  for index = job.first, job.last do
    job.id = ids[index]
    outcomes.conclude(job, "s", results[index])
  end
end

-- The jobs are given as id, result, id, result, ... from arguments[at] on.
function successes.apply(worker, arguments, at, has_cancels)
  local ids, results = {}, {}
  for index = 1, (#arguments - at + 1) / 2 do
    ids[index], results[index] = arguments[at + 2 * index - 2], arguments[at + 2 * index - 1]
  end
  for _, job in ipairs(find_runs(worker, ids, has_cancels)) do
    if not has_cancels then
      conclude_alike(job, ids, results)
    elseif not claims.finish(job) then
      outcomes.conclude(job, "s", results[job.first])
    end
  end
  space.bulk("HDEL", claims.key(worker), ids)
  jobs.flush()
end

return successes
