-- One step of a scan for the outcomes that are still kept. Writes nothing.
--
-- ARGV: the cursor.
-- Reply: the next cursor, and id, the outcome's first line, ...

local outcomes = require("outcomes")

local LONGEST_LABEL = 5000 -- two names of 200 characters, each quoted as up to 12
local page, rows = redis.call("SCAN", ARGV[1], "MATCH", outcomes.prefix .. "*", "COUNT", 250), {}
for _, key in ipairs(page[2]) do
  local label = string.match(redis.call("GETRANGE", key, 0, LONGEST_LABEL), "^[^\n]*\n")
  if label then
    rows[#rows + 1] = string.sub(key, #outcomes.prefix + 1)
    rows[#rows + 1] = label
  end
end
return { page[1], rows }
