-- Exact totals, such as "queued <queue>" or "backlog <limit>". A total of zero is not stored.

local space = require("space")

local COUNTS = space.prefix .. "counts"
local changes, stored
local counts = {}

space.on_begin(function()
  changes, stored = {}, {}
end)

function counts.add(name, change)
  changes[name] = (changes[name] or 0) + change
end

function counts.get(name)
  stored[name] = stored[name] or tonumber(redis.call("HGET", COUNTS, name) or 0)
  return stored[name] + (changes[name] or 0)
end

space.on_commit("counts", function()
  for name, change in pairs(changes) do
    if change ~= 0 and redis.call("HINCRBY", COUNTS, name, space.digits(change)) == 0 then
      redis.call("HDEL", COUNTS, name)
    end
  end
end)

return counts
