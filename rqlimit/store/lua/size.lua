-- The size that an operator has set for a gate or its limit. Writes nothing.
--
-- ARGV: gate.
-- Reply: the size, or 0.

local gates = require("gates")

local gate = gates.get(ARGV[1])
return gate.state.size or gate.limit.size or 0
