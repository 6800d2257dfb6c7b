-- Change a queue's settings.
--
-- ARGV: queue, changes as JSON: any of `size`, `aging` (ms) and `paused`, as {by}. `false` removes.
-- After a change of ageing, the sweep "aging <queue>" scores the queue's lanes again.
-- Twice: harmless.

local space = require("space")
local timers = require("timers")
local queues = require("queues")

local name, changes = ARGV[1], cjson.decode(ARGV[2])

space.allow_when_full()
local queue = queues.get(name)
if changes.aging ~= nil and (changes.aging or nil) ~= queue.aging then
  timers.sweep("aging " .. name)
end
if changes.paused then
  changes.paused.at = space.now
end
for setting, value in pairs(changes) do
  queue[setting] = value or nil
end
queues.save(name)
queues.stir(name)
space.commit()
