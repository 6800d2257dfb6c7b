-- End the lease of a worker whose process is known to have stopped, and hand back its jobs.
--
-- ARGV: worker, "stopped" or "crashed", the cause of the crash.
-- Reply: 1 when done, 0 to call again.
-- Twice: harmless.

local space = require("space")
local leases = require("leases")

space.allow_when_full()
space.budget = 200
local is_done = leases.revoke(ARGV[1], ARGV[2], ARGV[3])
space.commit()
return is_done and 1 or 0
