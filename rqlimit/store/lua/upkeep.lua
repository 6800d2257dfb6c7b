-- Do a share of the chores, so that a sweep ends even with no worker running.
--
-- ARGV: the sweeps that the caller waits for.
-- Reply: 1 while any of them is unfinished.
-- Twice: harmless.

local space = require("space")
local timers = require("timers")
local chores = require("chores")

space.allow_when_full()
chores.run()
space.commit()
for _, name in ipairs(ARGV) do
  if timers.get(name) then
    return 1
  end
end
return 0
