-- What a Redis function runs (see scripts.py): the script as it was defined at its namespace's first call.
--
-- Lua's memory is outside `maxmemory`. So once the namespaces have remembered enough, all are defined afresh.
-- luacheck: globals define, ignore call

local MOST_REMEMBERED = 8000
local DEFINITION_WEIGHT = 200 -- as so many things remembered
local defined, remembered = {}, 0

local function call(keys, arguments)
  if remembered > MOST_REMEMBERED then
    defined, remembered = {}, 0
  end
  if not defined[keys[1]] then
    defined[keys[1]], remembered = { define(keys) }, remembered + DEFINITION_WEIGHT
  end
  local script, space = unpack(defined[keys[1]])
  local reply = script(arguments)
  remembered, space.remembered = remembered + space.remembered, 0
  return reply
end
