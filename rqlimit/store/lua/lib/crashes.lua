-- Jobs whose process died under them. None of this uses an attempt.

local outcomes = require("outcomes")
local claims = require("claims")

local MOST_CRASHES = 3
local MOST_LOSSES = 10
local crashes = {}

-- The job was alone in its process, so the crash is its own.
function crashes.blame(job, cause)
  local count = (job.header.crashes or 0) + 1
  local error_json = outcomes.error(
    "WorkerLost", "The job's process died (" .. cause .. "): crash " .. count .. " of " .. MOST_CRASHES .. "."
  )
  if count >= MOST_CRASHES then
    outcomes.conclude(job, "f", error_json)
  else
    outcomes.log_error(job, error_json)
    claims.requeue(job, { crashes = count, suspect = true, errors = true, ran = true })
  end
end

-- The job may be to blame, so it runs alone from now on. One that takes down its whole machine is never seen
-- to crash alone; hence a bound on these too.
function crashes.suspect(job, was_crash)
  local count = (job.header.losses or 0) + 1
  if count >= MOST_LOSSES then
    outcomes.fail(job, "WorkerLost", "Its worker was lost " .. count .. " times while running it.")
  else
    claims.requeue(job, { losses = count, suspect = was_crash or count > 2 or job.header.suspect, ran = true })
  end
end

return crashes
