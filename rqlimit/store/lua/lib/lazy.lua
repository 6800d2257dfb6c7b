-- A stand-in for a module, which loads it when one of its fields is first read or set. See scripts.py.

local STAND_IN = {
  __index = function(stand_in, field)
    return stand_in[1]()[field]
  end,
  __newindex = function(stand_in, field, value)
    stand_in[1]()[field] = value
  end,
}

return function(load)
  return setmetatable({ load }, STAND_IN)
end
