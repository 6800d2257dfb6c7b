-- Delete schedules that the caller's code no longer has, once no worker declares them.
--
-- ARGV: tasks.
-- Reply: how many of them are still declared.
-- Twice: harmless.

local space = require("space")
local schedules = require("schedules")

local left = 0

space.allow_when_full()
for _, task in ipairs(ARGV) do
  if schedules.governor(task, true) or schedules.has_holders(task) then
    left = left + 1
  else
    schedules.delete(task)
  end
end
return left
