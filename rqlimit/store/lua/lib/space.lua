-- The namespace: its keys, its format, its clock, and the beginning and end of every script.
--
-- Times are milliseconds on the namespace's clock, which is Redis's TIME plus an offset that absorbs every
-- step backwards. A job's *place* in line is its run-at time on that clock, in microseconds.
--
-- A module may outlive the call that defined it. So it sets what belongs to one call in `space.on_begin`, and
-- keeps between calls only what stays true whatever happens in Redis, through `space.remember`.

local FORMAT = 1
local META = KEYS[1]
-- Modules keep their changes in memory and write them once, each before those that it builds on.
local COMMIT_ORDER = { "groups", "watchers", "lanes", "tree", "openings", "gates", "jobs", "queues", "counts" }
local MOST_ARGUMENTS = 4000 -- unpack() fails at 8,000. Even, so that pairs stay together.
local SMALL = 1000

local floor, format, huge = math.floor, string.format, math.huge
local beginnings, flushes, small_digits = {}, {}, {}
local stored, last_place
local space = { prefix = string.sub(META, 1, -#"meta" - 1), remembered = 0 }

-- Exact text for a whole number. `..` keeps only 14 digits, and Redis would format it slowly, as a float.
local function digits(number)
  local text = small_digits[number]
  if not text then
    text = format("%d", number)
    if number < SMALL and number >= 0 then
      small_digits[number] = text
    end
  end
  return text
end
space.digits = digits

function space.on_begin(reset)
  beginnings[#beginnings + 1] = reset
end

function space.begin()
  stored = redis.call("HMGET", META, "format", "clock", "offset", "place", "counter", "due", "keeper")
  if tonumber(stored[1] or FORMAT) > FORMAT then
    error("RQLIMIT_FORMAT " .. stored[1] .. " " .. FORMAT, 0)
  end
  local time = redis.call("TIME")
  local wall = time[1] * 1000000 + time[2]
  last_place = tonumber(stored[4] or 0)
  space.offset_micros = math.max(tonumber(stored[3] or 0), tonumber(stored[2] or 0) - wall)
  space.micros = wall + space.offset_micros
  space.now = floor(space.micros / 1000)
  space.now_text = digits(space.now)
  space.counter = tonumber(stored[5] or 0) -- draws turns and fencing tokens
  space.due, space.due_moved = tonumber(stored[6]) or huge, false -- nothing is due before this microsecond
  space.keeper = stored[7] or "" -- the one worker that wakes up at `due`
  space.budget = 0 -- what is left for the bounded loop in progress
  for index = 1, #beginnings do
    beginnings[index]()
  end
end

-- Keep a value for later calls, and return it. function.lua bounds how many are kept.
function space.remember(memory, key, value)
  memory[key], space.remembered = value, space.remembered + 1
  return value
end

-- The first of `count` places, each later than any given out before.
function space.take_places(count)
  local first = math.max(space.micros, last_place + 1)
  last_place = first + count - 1
  return first
end

function space.next_turn()
  space.counter = space.counter + 1
  return space.counter
end

function space.expect(micros)
  if micros < space.due then
    space.due, space.keeper, space.due_moved = micros, "", true
  end
end

-- Run a variadic command over any number of values. A reply that is a list comes back whole.
function space.bulk(command, key, values)
  local count = #values
  if count <= MOST_ARGUMENTS then
    return count > 0 and redis.call(command, key, unpack(values)) or values
  end
  local replies = {}
  for first = 1, count, MOST_ARGUMENTS do
    local last = math.min(first + MOST_ARGUMENTS - 1, count)
    local reply = redis.call(command, key, unpack(values, first, last))
    for index = 1, type(reply) == "table" and #reply or 0 do
      replies[#replies + 1] = reply[index]
    end
  end
  return replies
end

-- The value under `key` of a table of tables, made on first use.
function space.slot(tables, key)
  local found = tables[key]
  if not found then
    found = {}
    tables[key] = found
  end
  return found
end

-- Redis at maxmemory refuses a script whose first write could grow it. After a removal, it allows the rest.
function space.allow_when_full()
  redis.call("DEL", KEYS[2])
end

function space.on_commit(module, flush)
  flushes[module] = flush
end

-- `last_word` runs when every module has written, and may still change the keeper.
function space.commit(last_word)
  for index = 1, #COMMIT_ORDER do
    local flush = flushes[COMMIT_ORDER[index]]
    if flush then
      flush()
    end
  end
  if last_word then
    last_word()
  end
  if space.due_moved and space.keeper == "" and space.due < space.micros + 2000000 then
    -- Too soon to leave to the workers' slow poll.
    redis.call("ZADD", space.prefix .. "alarm", "0", "")
  end
  redis.call("HSET", META, "clock", digits(space.micros), "place", digits(last_place), "counter", digits(space.counter))
  local due, offset = space.due < huge and digits(space.due) or "never", digits(space.offset_micros)
  if due ~= stored[6] or space.keeper ~= stored[7] or offset ~= stored[3] then
    redis.call("HSET", META, "format", FORMAT, "offset", offset, "due", due, "keeper", space.keeper)
  end
end

return space
