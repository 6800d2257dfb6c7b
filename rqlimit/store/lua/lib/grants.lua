-- The jobs that one exchange starts: what the worker is told, and the claims that record it (see claims.lua).

local space = require("space")

local told, claimed, told_count, claimed_count
local grants = {}

space.on_begin(function()
  told, claimed, told_count, claimed_count = {}, {}, 0, 0
  grants.told = told -- id, record, place, id, record, place, ...
end)

-- Tell the worker of a claim that it has already.
function grants.repeat_claim(id, record, place)
  told[told_count + 1], told[told_count + 2], told[told_count + 3] = id, record, place
  told_count = told_count + 3
end

function grants.add(id, header_text, payload, place)
  grants.repeat_claim(id, header_text .. payload, place)
  claimed[claimed_count + 1], claimed[claimed_count + 2] = id, header_text .. place .. " " .. space.now_text
  claimed_count = claimed_count + 2
end

function grants.record(claims_key)
  space.bulk("HSET", claims_key, claimed)
end

return grants
