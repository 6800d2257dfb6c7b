-- Gates that may have room again. Each enters the root of every tree where it has waiters (see tree.lua).

local space = require("space")
local queues = require("queues")

local pending = {}
local openings = {}

function openings.waiters_key(gate, tree_name)
  return space.prefix .. "waiters:" .. gate.id .. "|" .. tree_name
end

function openings.add(gate)
  pending[gate], space.has_openings = true, true
end

function openings.apply()
  for gate in pairs(pending) do
    for tree_name in pairs(gate.state.trees or {}) do
      local best = redis.call("ZRANGE", openings.waiters_key(gate, tree_name), "0", "0", "WITHSCORES")
      redis.call("ZADD", space.prefix .. "branch:" .. tree_name, best[2], "G" .. gate.id)
      queues.stir(string.match(tree_name, "^[^/]*"))
    end
  end
  pending, space.has_openings = {}, false
end

space.on_commit("openings", openings.apply)

return openings
