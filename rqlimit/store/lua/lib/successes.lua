-- Successes, the commonest report. Neighbours that have one header are concluded together.

local space = require("space")
local jobs = require("jobs")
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

local function conclude_alike(job, ids, results, first, last)
  claims.release(job, last - first + 1)
  if outcomes.is_plain(job.header) then -- Releasing an ordered gate changes the header.
    return outcomes.succeed_all(job.header, ids, results, first, last)
  end
  for index = first, last do
    job.id = ids[index]
    outcomes.conclude(job, "s", results[index])
  end
end

-- The jobs are given as id, result, id, result, ... from ARGV[at] on.
function successes.apply(worker, at, has_cancels)
  local ids, results, held = {}, {}, claims.key(worker)
  for index = 1, (#ARGV - at + 1) / 2 do
    ids[index], results[index] = ARGV[at + 2 * index - 2], ARGV[at + 2 * index - 1]
  end
  local texts, first = space.bulk("HMGET", held, ids), 1
  while first <= #ids do
    local job, last = claims.parse(worker, ids[first], texts[first]), first
    if job and not has_cancels then
      last = outcomes.is_plain(job.header) and last_alike(texts, first, job.text) or first
      conclude_alike(job, ids, results, first, last)
    elseif job and not claims.finish(job) then
      outcomes.conclude(job, "s", results[first])
    end
    first = last + 1
  end
  space.bulk("HDEL", held, ids)
  jobs.flush()
end

return successes
