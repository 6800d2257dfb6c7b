-- The namespace: its keys, its format, its clock, and the end of every script.
--
-- Times are milliseconds on the namespace's clock, which is Redis's TIME plus an offset that absorbs every
-- step backwards. A job's *place* in line is its run-at time on that clock, in microseconds.

local FORMAT = 1
local META = KEYS[1]
-- Modules keep their changes in memory and write them once, each before those that it builds on.
local COMMIT_ORDER = { "groups", "watchers", "lanes", "openings", "gates", "jobs", "queues", "counts" }
local MOST_ARGUMENTS = 4000 -- unpack() fails at 8,000. Even, so that pairs stay together.

local stored = redis.call("HMGET", META, "format", "clock", "offset", "place", "counter", "due", "keeper")
if tonumber(stored[1] or FORMAT) > FORMAT then
  error("RQLIMIT_FORMAT " .. stored[1] .. " " .. FORMAT, 0)
end

local time = redis.call("TIME")
local wall = time[1] * 1000000 + time[2]
local offset = math.max(tonumber(stored[3] or 0), tonumber(stored[2] or 0) - wall)
local last_place = tonumber(stored[4] or 0)
local due = tonumber(stored[6]) or math.huge
local flushes = {}

local space = {
  prefix = string.sub(META, 1, -#"meta" - 1),
  micros = wall + offset,
  offset_micros = offset,
  now = math.floor((wall + offset) / 1000),
  counter = tonumber(stored[5] or 0), -- draws turns and fencing tokens
  due = due, -- no timer or scheduled job is due before this microsecond
  keeper = stored[7] or "", -- the one worker that wakes up at `due`
  has_openings = false, -- see openings.lua, which a script without gates need not load
  budget = 0, -- what is left for the bounded loop in progress
}

-- Exact text for a whole number; `..` keeps only 14 digits.
function space.digits(number)
  return string.format("%d", number)
end

space.now_text = space.digits(space.now)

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
  local digits = space.digits
  redis.call("HSET", META, "clock", digits(space.micros), "place", digits(last_place), "counter", digits(space.counter))
  if space.due ~= due or space.keeper ~= stored[7] or offset ~= tonumber(stored[3]) then
    local due_text = space.due < math.huge and digits(space.due) or "never"
    redis.call("HSET", META, "format", FORMAT, "offset", digits(offset), "due", due_text, "keeper", space.keeper)
  end
end

return space
