-- Where one job stands. Writes nothing.
--
-- ARGV: id, group (may be empty), and "full" to include its arguments and errors.
-- Reply: {} if there is no such job. Else status, outcome, record, run-at in wall-clock microseconds, worker,
--        errors; each "" or {} where it does not apply. The status is "" when there is an outcome.

local space = require("space")
local jobs = require("jobs")
local waiting = require("waiting")
local groups = require("groups")
local claims = require("claims")

local id, group, is_full = ARGV[1], ARGV[2], ARGV[3] == "full"

local job = jobs.get(id)
local outcome = redis.call("GET", space.prefix .. "outcome:" .. id)
  or not job and group ~= "" and groups.outcome(group, id)
local status, place, worker = "", nil, nil
if job and not outcome then
  local schedule
  place, schedule = waiting.find(job)
  if job.header.after or schedule and place > space.micros then
    status = "scheduled"
  else
    status = place and "queued" or "running"
  end
  worker = status == "running" and is_full and claims.owner(id)
elseif not outcome then
  -- A corrupt record waits until a worker comes to fail it.
  return jobs.exists(id) and { "queued", "", "", "", "", {} } or {}
end
return {
  status,
  outcome and (is_full and outcome or string.match(outcome, "^[^\n]*\n")) or "",
  job and job.text .. (is_full and job.payload or "") or "",
  place and space.digits(place - space.offset_micros) or "",
  worker or "",
  is_full and redis.call("LRANGE", space.prefix .. "errors:" .. id, 0, -1) or {},
}
