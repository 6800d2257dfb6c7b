-- Gates that may have room again. Each enters the root of every tree where it has waiters (see tree.lua).

local space = require("space")
local queues = require("queues")

local NONE = {}
local openings = {
  pending = nil, -- the gates that have not entered their roots yet, if any
}

space.on_begin(function()
  openings.pending = nil
end)

function openings.waiters_key(gate, tree_name)
  return space.prefix .. "waiters:" .. gate.id .. "|" .. tree_name
end

function openings.add(gate)
  space.slot(openings, "pending")[gate] = true
end

function openings.apply()
  for gate in pairs(openings.pending or NONE) do
    for tree_name in pairs(gate.state.trees or NONE) do
      local best = redis.call("ZRANGE", openings.waiters_key(gate, tree_name), "0", "0", "WITHSCORES")
      redis.call("ZADD", space.prefix .. "branch:" .. tree_name, best[2], "G" .. gate.id)
      queues.stir(string.match(tree_name, "^[^/]*"))
    end
  end
  openings.pending = nil
end

space.on_commit("openings", openings.apply)

return openings
