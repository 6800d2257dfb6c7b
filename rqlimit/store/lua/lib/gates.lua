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
local floor, round = math.floor, rates.round
-- Packing numbers is several times quicker than printing them. Only fakeredis has no cmsgpack.
local has_msgpack = pcall(function() return cmsgpack.pack end)
local encode, decode = has_msgpack and cmsgpack.pack or cjson.encode, has_msgpack and cmsgpack.unpack or cjson.decode

local known, limits_by_text = {}, {}
local now, limits
local current, current_count -- the gates that this call has read
local latest -- by limit: the last key of a rate that this call has taken from
local gates = {}

space.on_begin(function()
  for index = 1, current_count or 0 do
    current[index].is_read = false
  end
  now, limits, current, current_count, latest = space.now, {}, {}, 0, {}
end)

-- Never change the table that this gives.
function gates.limit(name)
  if not limits[name] then
    local text = redis.call("HGET", LIMITS, name)
    limits[name] = text and (limits_by_text[text] or space.remember(limits_by_text, text, cjson.decode(text))) or NONE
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
  for _, gate in ipairs(current) do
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
    rates.configure(gate)
  end
end

-- The gate with this id, of no use until it has been read.
function gates.named(id)
  return known[id] or space.remember(known, id, { id = id, name = string.match(id, "^[^=]*"), is_read = false })
end

-- `saved` is the text that an earlier call made of `state`. While Redis has that and the same limit, all that
-- was worked out then still holds, except an adaptive rate's share.
local function load(gate, text)
  local state, is_same = gate.state, text and text == gate.saved
  if not is_same then
    state = text and decode(text) or { used = 0, queued = 0, lanes = 0 }
  end
  gate.state, gate.text, gate.saved, gate.expired, gate.reminded = state, text, false, 0, false
  gate.used, gate.queued = state.used, state.queued
  if not is_same or state.cut or gate.limit ~= (limits[gate.name] or gates.limit(gate.name)) then
    gates.configure(gate)
  end
end

-- Read those of these gates that this call has not.
function gates.read(wanted)
  local ids, before = nil, current_count
  for index = 1, #wanted do
    local gate = wanted[index]
    if not gate.is_read then
      ids, current_count = ids or {}, current_count + 1
      gate.is_read, current[current_count], ids[current_count - before] = true, gate, gate.id
    end
  end
  if ids then
    local texts = space.bulk("HMGET", GATES, ids)
    for index = 1, #ids do
      load(current[before + index], texts[index])
    end
    space.budget = space.budget - #ids
  end
end

function gates.get(id)
  local gate = known[id] or gates.named(id)
  if not gate.is_read then
    gates.read({ gate })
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
  local state = gate.state
  state.used = round(state.used + cost)
  if gate.rate then
    rates.charge(gate, cost, place / 1000)
    latest[gate.name] = gate.id ~= gate.name and gate or nil
  end
end

function gates.release(gate, cost)
  local state = gate.state
  state.used = round(state.used - cost)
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

-- "latest:<limit>" names a key of a rate that is in use, for `status` to show when none has jobs waiting.
function gates.latest_key(name)
  return space.prefix .. "latest:" .. name
end

-- "overrides:<limit>" lists the gates that an operator has resized or paused one by one.
function gates.list_override(gate)
  local is_overridden = gate.state.size or gate.state.paused
  redis.call(is_overridden and "SADD" or "SREM", space.prefix .. "overrides:" .. gate.name, gate.id)
end

local function is_worth_keeping(gate, state)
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

local function forget(gate)
  if gate.state.last then
    rates.forget(gate)
  end
  if gate.state.timer then
    timers.clear("gate " .. gate.id)
  end
end

-- Note how a gate has changed its limit's totals, and its list of the gates with waiting jobs.
local function note_change(changes, gate, used, queued)
  local change = changes[gate.name]
  if not change then
    change = { used = 0, queued = 0, backlog = {}, cleared = {} }
    changes[gate.name] = change
  end
  change.used = change.used + (used - gate.used)
  if queued ~= gate.queued then
    change.queued = change.queued + queued - gate.queued
    if queued > 0 then
      local backlog, count = change.backlog, #change.backlog
      backlog[count + 1] = space.digits(queued)
      backlog[count + 2] = gate.id
    else
      change.cleared[#change.cleared + 1] = gate.id
    end
  end
end

local function write_changes(changes)
  for name, change in pairs(changes) do
    counts.add("used " .. name, floor(change.used * 1000000 + 0.5)) -- in millionths
    counts.add("backlog " .. name, change.queued)
    space.bulk("ZADD", space.prefix .. "backlog:" .. name, change.backlog)
    space.bulk("ZREM", space.prefix .. "backlog:" .. name, change.cleared)
  end
end

space.on_commit("gates", function()
  if current_count == 0 then
    return
  end
  local changes, saved, deleted, count = {}, {}, {}, 0
  for index = 1, current_count do
    local gate = current[index]
    local state = gate.state
    note_change(changes, gate, state.used, state.queued)
    if is_worth_keeping(gate, state) then
      local text = encode(state)
      gate.saved = text
      if text ~= gate.text then
        count = count + 2
        saved[count - 1] = gate.id
        saved[count] = text
      end
      if gate.reminded then
        timers.set("gate " .. gate.id, state.timer)
      end
    elseif gate.text then
      deleted[#deleted + 1] = gate.id
      forget(gate)
    end
    if gate.expired > 0 then
      rates.trim(gate)
    end
  end
  write_changes(changes)
  for name, gate in pairs(latest) do
    redis.call("SET", gates.latest_key(name), gate.id, "PX", space.digits(gate.window))
  end
  space.bulk("HSET", GATES, saved)
  space.bulk("HDEL", GATES, deleted)
end)

return gates
