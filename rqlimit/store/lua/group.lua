-- Change a group.
--
-- ARGV: group, action, its argument.
--       open <settings as JSON: size, ttl, cancel_on_error, lean> creates the group or attaches to it;
--       seal says that the body has left; stop <reason> cancels; discard frees it as soon as it has closed;
--       touch puts off its expiry; look changes nothing.
-- Reply: the group's state as JSON, with `running`; or "" if it is gone.
-- Twice: harmless.

local space = require("space")
local timers = require("timers")
local gates = require("gates")
local groups = require("groups")

local UNBOUNDED = 1e12
local id, action, argument = ARGV[1], ARGV[2], ARGV[3]
local group = groups.get(id)

local function open(settings)
  group = group or { total = 0, pending = 0, succeeded = 0, failed = 0, cancelled = 0, opened = space.now }
  group.ttl, group.lean = settings.ttl, settings.lean
  group.cancel_on_error = settings.cancel_on_error or group.cancel_on_error
  timers.set("group " .. id, space.now + group.ttl)
  if group.closed then
    return
  end
  group.sealed, group.size = nil, settings.size or group.size
  redis.call("ZADD", space.prefix .. "open-groups", group.opened, id)
  if not group.stopped then
    gates.save_limit("~" .. id, { declared = { size = group.size or UNBOUNDED } })
    gates.drop_hold(gates.get("~" .. id))
  end
end

if not group and action ~= "open" then
  return ""
elseif action ~= "look" then
  space.allow_when_full()
  if action == "open" then
    open(cjson.decode(argument))
  elseif action == "stop" then
    groups.stop(id, group, argument)
  elseif action ~= "touch" then
    group.sealed = true
  end
  groups.save(id, group)
  groups.close_if_done(id, group)
  if action == "discard" and group.closed then
    groups.delete(id)
  elseif action == "discard" then
    group.ttl = 1000
    timers.set("group " .. id, space.now + group.ttl)
  end
  space.commit()
end
group.running = gates.get("~" .. id).state.used
return cjson.encode(group)
