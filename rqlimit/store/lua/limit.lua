-- Declare a limit, or override it for all keys or for one gate.
--
-- ARGV: limit, gate (empty for all keys), changes as JSON. The changes are any of `declared`; `fallback`, a
--       declaration that counts only if there is none; `size`; and `paused`, as {by, length}. `false` removes.
-- Reply: whether any worker has declared the limit. If the change was for all keys, the sweep
--        "resize <limit>" brings it to the backlog.
-- Twice: harmless.

local space = require("space")
local timers = require("timers")
local gates = require("gates")
local chores = require("chores")

local name, gate_id, changes = ARGV[1], ARGV[2], cjson.decode(ARGV[3])

local function is_same(a, b)
  for _, pair in ipairs({ { a, b }, { b, a } }) do
    for field, value in pairs(pair[1]) do
      if pair[2][field] ~= value then
        return false
      end
    end
  end
  return true
end

local function override(target)
  if changes.size ~= nil then
    target.size = changes.size or nil
  end
  if changes.paused ~= nil then
    local length = changes.paused and changes.paused.length
    target.paused = changes.paused and { by = changes.paused.by, at = space.now, ends = length and space.now + length }
      or nil
  end
  return changes.size ~= nil or changes.paused ~= nil
end

space.allow_when_full()
local before = gates.limit(name)
local declared = changes.declared or before.declared or changes.fallback
local is_redeclared = declared and not is_same(declared, before.declared or {})
local limit = { declared = declared, size = before.size, paused = before.paused }
if (gate_id == "" and override(limit)) or is_redeclared then
  gates.save_limit(name, limit)
  timers.sweep("resize " .. name)
end
if gate_id ~= "" then
  local gate = gates.get(gate_id)
  override(gate.state)
  gates.configure(gate)
  chores.reopen(gate)
  gates.list_override(gate)
end
space.commit()
return declared and 1 or 0
