-- A gate is one key of one limit: "<limit>" or "<limit>=<key>". A group is a limit too, named "~<group>".
--
-- A limit is {declared, size, paused}: what the code says, and what an operator says over it.
-- A gate's state has `used` (the cost of its running jobs), `queued` and `lanes` (how many wait for it),
-- `trees` (where it has parked branches), `hold`, `timer`, `retry_at`, an operator's `size` and `paused`,
-- and the fields of rates.lua. It is deleted once it says nothing.

local space = require("space")
local counts = require("counts")
local timers = require("timers")
local rates = require("rates")
local openings = require("openings")

local LIMITS, GATES = space.prefix .. "limits", space.prefix .. "gates"
local NONE = {}
local now = space.now
local limits, cache = {}, {}
local gates = {}

function gates.limit(name)
  if not limits[name] then
    local text = redis.call("HGET", LIMITS, name)
    limits[name] = text and cjson.decode(text) or {}
  end
  return limits[name]
end

function gates.save_limit(name, limit)
  limits[name] = limit
  if next(limit) then
    redis.call("HSET", LIMITS, name, cjson.encode(limit))
  else
    redis.call("HDEL", LIMITS, name)
  end
  for _, gate in pairs(cache) do
    if gate.name == name then
      gates.configure(gate)
    end
  end
end

-- Work out a gate's size, which is nil until some worker has declared its limit.
function gates.configure(gate)
  local limit = gates.limit(gate.name)
  local declared = limit.declared
  gate.limit, gate.declared = limit, declared or NONE
  gate.size = declared and (gate.state.size or limit.size or declared.size)
  gate.rate = declared and declared.period and declared
  if gate.rate then
    rates.refresh(gate)
  end
end

function gates.get(id)
  local gate = cache[id]
  if not gate then
    local text = redis.call("HGET", GATES, id)
    local state = text and cjson.decode(text) or { used = 0, queued = 0, lanes = 0 }
    local name = string.match(id, "^[^=]*")
    gate = {
      id = id, name = name, state = state, text = text, used = state.used, queued = state.queued, expired = 0,
      limit = nil, declared = nil, size = nil, rate = nil,
    }
    space.budget = space.budget - 1
    gates.configure(gate)
    cache[id] = gate
  end
  return gate
end

function gates.open(gate)
  if gate.state.trees then
    openings.add(gate)
  end
end

-- Open the gate at `at`, unless it will open sooner.
function gates.remind(gate, at)
  if at < (gate.state.timer or math.huge) then
    gate.state.timer, gate.reminded = math.ceil(at), true
  end
end

function gates.drop_hold(gate)
  gate.state.hold = nil
  gates.open(gate)
end

local function pause_end(paused)
  return paused and (paused.ends or math.huge) or 0
end

-- Until when the gate admits nothing at all. A time not after now means that it is not shut.
function gates.shut_until(gate)
  local state = gate.state
  if not gate.size or gate.size == 0 then
    return math.huge
  elseif state.paused or gate.limit.paused or state.retry_at then
    return math.max(pause_end(state.paused), pause_end(gate.limit.paused), state.retry_at or 0)
  end
  return 0
end

-- When `cost` will fit with `reserved` to spare: now, later, or math.huge if time alone will not do it.
function gates.admits_at(gate, cost, reserved, held_tat)
  if gate.rate then
    return rates.admits_at(gate, cost, reserved, held_tat)
  end
  return gate.state.used + cost + reserved < gate.size + 5e-7 and now or math.huge
end

function gates.take(gate, cost, place)
  gate.state.used = rates.round(gate.state.used + cost)
  if gate.rate then
    rates.charge(gate, cost, place / 1000)
  end
end

function gates.release(gate, cost)
  gate.state.used = rates.round(gate.state.used - cost)
  if not gate.rate then
    gates.open(gate)
  end
end

function gates.refund(gate, cost, granted_at)
  if gate.rate then
    rates.refund(gate, cost, granted_at)
    gates.open(gate)
  end
end

-- An API said to come back at `resume_at`. A pause never shortens.
function gates.back_off(gate, resume_at, granted_at)
  gate.state.retry_at = math.max(gate.state.retry_at or 0, resume_at)
  if gate.rate then
    rates.back_off(gate, gate.state.retry_at, granted_at)
  end
  gates.drop_hold(gate)
end

-- "overrides:<limit>" lists the gates that an operator has resized or paused one by one.
function gates.list_override(gate)
  local is_overridden = gate.state.size or gate.state.paused
  redis.call(is_overridden and "SADD" or "SREM", space.prefix .. "overrides:" .. gate.name, gate.id)
end

local function is_worth_keeping(gate)
  local state = gate.state
  if state.paused and pause_end(state.paused) <= now then
    state.paused = nil
    gates.list_override(gate)
  end
  if state.used > 0 or state.queued > 0 or state.size then
    return true
  end
  local matters_until =
    math.max(pause_end(state.paused), state.retry_at or 0, gate.rate and rates.matters_until(gate) or 0)
  if matters_until > now then
    gates.remind(gate, matters_until)
  end
  return matters_until > now
end

local function has_more_than_counts(state)
  for field in pairs(state) do
    if field ~= "used" and field ~= "queued" and field ~= "lanes" then
      return true
    end
  end
  return false
end

-- cjson formats every number as a float, which takes most of its time.
local function encode(state)
  if state.used % 1 ~= 0 or has_more_than_counts(state) then
    return cjson.encode(state)
  end
  return string.format('{"used":%d,"queued":%d,"lanes":%d}', state.used, state.queued, state.lanes)
end

space.on_commit("gates", function()
  local saved, deleted, backlogs, cleared = {}, {}, {}, {}
  for id, gate in pairs(cache) do
    local state = gate.state
    if state.used ~= gate.used then
      counts.add("used " .. gate.name, math.floor((state.used - gate.used) * 1000000 + 0.5)) -- in millionths
    end
    if state.queued ~= gate.queued then
      counts.add("backlog " .. gate.name, state.queued - gate.queued)
      local list = space.slot(state.queued > 0 and backlogs or cleared, gate.name)
      list[#list + 1] = state.queued > 0 and space.digits(state.queued) or nil
      list[#list + 1] = id
    end
    if is_worth_keeping(gate) then
      local text = encode(state)
      if text ~= gate.text then
        saved[#saved + 1] = id
        saved[#saved + 1] = text
      end
      if gate.reminded then
        timers.set("gate " .. id, state.timer)
      end
    elseif gate.text then
      deleted[#deleted + 1] = id
      if state.last then
        rates.forget(gate)
      end
      if state.timer then
        timers.clear("gate " .. id)
      end
    end
    if gate.expired > 0 then
      rates.trim(gate)
    end
  end
  space.bulk("HSET", GATES, saved)
  space.bulk("HDEL", GATES, deleted)
  for name, list in pairs(backlogs) do
    space.bulk("ZADD", space.prefix .. "backlog:" .. name, list)
  end
  for name, list in pairs(cleared) do
    space.bulk("ZREM", space.prefix .. "backlog:" .. name, list)
  end
end)

return gates
