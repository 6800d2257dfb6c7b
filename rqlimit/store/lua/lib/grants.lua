-- The jobs that one exchange starts: what the worker is told, and the claims that record it (see claims.lua).

local space = require("space")

local told, told_count -- id, record, place, id, record, place, ...
local claimed, claimed_count -- id, claim, id, claim, ...
local granted_at
local grants = {}

space.on_begin(function()
  told, told_count, claimed, claimed_count, granted_at = {}, 0, {}, 0, " " .. space.now_text
end)

-- Tell the worker of a claim that it has already.
function grants.repeat_claim(id, record, place)
  told[told_count + 1], told[told_count + 2], told[told_count + 3] = id, record, place
  told_count = told_count + 3
end

function grants.add(id, header_text, payload, place)
  grants.repeat_claim(id, header_text .. payload, place)
  claimed[claimed_count + 1], claimed[claimed_count + 2] = id, header_text .. place .. granted_at
  claimed_count = claimed_count + 2
end

function grants.record(claims_key)
  space.bulk("HSET", claims_key, claimed)
end

function grants.told()
  return told
end

return grants
