-- The arithmetic of a rate's gate: a sliding window that bounds it, and a pace that spreads it.
--
-- The window is kept in buckets, 100 to its length, each expiring by its latest grant. The open bucket is `fresh`,
-- dated `last`. Closed ones are "<last> <cost>" in a list, the first of them dated `oldest`.
-- `total` is the sum of all. `tat` is when the pace next admits a job.
--
-- Expired buckets stay in `total` until it matters, or until they are many.
--
-- Scripts that only look at a gate do not save its state, so reading must not change the list either. Expired
-- buckets are counted in `gate.expired`, and rates.trim removes them when the state is saved.

local space = require("space")

local BUCKETS, EXPIRY_PAGE = 100, 8
local ADAPTIVE_MEMORY = 100 -- windows, by when any cut has been made good
local floor, max, min, huge = math.floor, math.max, math.min, math.huge
local digits = space.digits
local now
local rates = {
  lead = 0, -- A worker whose replies are slow says how late its jobs will start, and they count from then.
}

space.on_begin(function()
  now, rates.lead = space.now, 0
end)

-- Costs have six decimals. Rounding every sum keeps them exact.
local function round(amount)
  return amount % 1 == 0 and amount or floor(amount * 1000000 + 0.5) / 1000000
end
rates.round = round

local function buckets_key(gate)
  return space.prefix .. "window:" .. gate.id
end

local function bucket_text(last, cost)
  return digits(last) .. " " .. (cost % 1 == 0 and digits(cost) or cost)
end

local function read_bucket(text)
  local last, cost = string.match(text or "", "(%S+) (%S+)")
  return tonumber(last), tonumber(cost)
end

local function closed_buckets(gate)
  return gate.state.oldest and redis.call("LRANGE", buckets_key(gate), gate.expired, "-1") or {}
end

local function set_tat(gate, tat)
  gate.state.tat, gate.state.interval = tat, gate.interval
end

-- An adaptive rate's share of its size. It creeps up to where it was refused, and then climbs ever faster.
local function share(gate)
  local cut = gate.rate.adaptive and gate.state.cut
  local windows = cut and max(0, now - cut.at) / gate.window
  return cut and min(1, cut.share * (1 + windows / 400 + (windows / 50) ^ 5)) or 1
end

local function set_pace(gate)
  local state = gate.state
  gate.allowed = max(1, gate.size * share(gate))
  gate.interval = gate.window / gate.allowed
  gate.burst = min(gate.rate.burst or 0, gate.allowed)
  local since = max(now, state.retry_at or 0, state.first_at or 0)
  if state.tat and state.tat > since and math.abs(state.interval / gate.interval - 1) > 1e-9 then
    -- Resized. A smaller size stretches the wait, but a window from now it owes nothing for the old one's jobs.
    local wait = state.tat - since
    set_tat(gate, since + min(wait * gate.interval / state.interval, max(wait, gate.window)))
  end
end

function rates.configure(gate)
  gate.window = gate.rate.period + gate.rate.margin + 1 -- `now` is rounded down
  gate.catch_up = max(20, gate.rate.period / BUCKETS)
  set_pace(gate)
end

-- What the window holds now.
function rates.total(gate)
  local state, page, at = gate.state, nil, EXPIRY_PAGE
  if state.last and state.last + gate.window <= now then
    rates.forget(gate)
  end
  while state.oldest and state.oldest + gate.window <= now do
    if at == EXPIRY_PAGE then
      page, at = redis.call("LRANGE", buckets_key(gate), digits(gate.expired), digits(gate.expired + EXPIRY_PAGE)), 0
    end
    at, gate.expired = at + 1, gate.expired + 1
    local _, cost = read_bucket(page[at])
    state.total, state.oldest = round(state.total - (cost or 0)), read_bucket(page[at + 1])
  end
  return state.total or 0
end

function rates.forget(gate)
  local state = gate.state
  if state.oldest then
    gate.expired = redis.call("LLEN", buckets_key(gate))
  end
  state.total, state.fresh, state.last, state.oldest = nil, nil, nil, nil
end

function rates.trim(gate)
  redis.call("LTRIM", buckets_key(gate), digits(gate.expired), "-1")
end

-- Until when an idle gate's state still matters.
function rates.matters_until(gate)
  local state = gate.state
  return max(
    state.last and state.last + gate.window or 0,
    state.first_at and state.first_at + gate.window or 0,
    state.cut and state.cut.at + ADAPTIVE_MEMORY * gate.window or 0,
    state.tat or 0
  )
end

local function window_admits_at(gate, cost, reserved)
  local state = gate.state
  local room = max(gate.allowed, cost) - cost - reserved
  local excess = (state.total or 0) <= room and 0 or round(rates.total(gate) - room)
  if excess <= 0 then
    return now
  elseif excess > (state.total or 0) then
    return huge
  end
  for _, bucket in ipairs(closed_buckets(gate)) do
    local last, freed = read_bucket(bucket)
    excess = round(excess - freed)
    if excess <= 0 then
      return last + gate.window
    end
  end
  return state.last + gate.window
end

-- When `cost` will fit with `reserved` to spare. A holder brings the pacing time that it was refused with.
function rates.admits_at(gate, cost, reserved, held_tat)
  local state = gate.state
  if not state.tat and gate.rate.first_delay then
    state.first_at = now + gate.rate.first_delay
    set_tat(gate, state.first_at)
  end
  local tat = min(state.tat or 0, held_tat or huge)
  local paced = max(tat - max(0, gate.burst - cost) * gate.interval, state.first_at or 0)
  -- `tat` has fractions, and so has the present. A microsecond's grace covers rounding in a burst.
  return paced * 1000 > space.micros + 1 and max(paced, now + 1) or window_admits_at(gate, cost, reserved)
end

local function close_bucket(gate)
  local state = gate.state
  if state.last + gate.window <= now or (state.oldest or now) + 2 * gate.window <= now then
    rates.total(gate)
  end
  if state.last then
    redis.call("RPUSH", buckets_key(gate), bucket_text(state.last, state.fresh))
    state.oldest, state.fresh = state.oldest or state.last, 0
  end
end

local function add_to_window(gate, cost)
  local state, width = gate.state, gate.window / BUCKETS
  local at = max(now + rates.lead, state.last or 0)
  if state.last and floor(state.last / width) ~= floor(at / width) then
    close_bucket(gate)
  end
  state.last = at
  state.fresh, state.total = round((state.fresh or 0) + cost), round((state.total or 0) + cost)
end

-- Take a grant out of the window. Returns how much was still there.
--
-- A lead may have dated it into any bucket from `granted_at` on. Taking from the earliest first is safe: what stays
-- in its own bucket instead expires no sooner.
local function remove_from_window(gate, cost, granted_at)
  local state, left = gate.state, cost
  if not state.last or granted_at + gate.window <= now then
    return 0
  end
  for index, bucket in ipairs(closed_buckets(gate)) do
    local last, charged = read_bucket(bucket)
    if last >= granted_at and charged > 0 then
      local taken = min(left, charged)
      redis.call("LSET", buckets_key(gate), gate.expired + index - 1, bucket_text(last, round(charged - taken)))
      left = round(left - taken)
      if left == 0 then
        break
      end
    end
  end
  local taken = min(left, state.fresh)
  local removed = round(cost - left + taken)
  state.fresh, state.total = round(state.fresh - taken), round(state.total - removed)
  return removed
end

-- The earliest that the pace may resume from: a late worker may catch up a little, but not beyond a burst.
local function pace_floor(gate)
  local catch_up = max(0, gate.catch_up - max(0, gate.burst - 1) * gate.interval)
  return max(gate.state.tat or now, now - max(catch_up, gate.state.credit or 0))
end

function rates.charge(gate, cost, run_at)
  local state = gate.state
  add_to_window(gate, cost)
  set_tat(gate, max(pace_floor(gate), run_at) + cost * gate.interval)
  state.credit = state.credit and state.tat < now and now - state.tat + gate.catch_up or nil
end

function rates.refund(gate, cost, granted_at)
  local refunded = remove_from_window(gate, cost, granted_at)
  if refunded > 0 then
    local state = gate.state
    local after_pause = state.retry_at and min(state.tat, state.retry_at + gate.burst * gate.interval)
    set_tat(gate, max(pace_floor(gate) - refunded * gate.interval, after_pause or 0))
    -- The pace may fall this far behind without loss, or a large refund could not be used.
    state.credit = state.tat < now and now - state.tat + gate.catch_up or nil
  end
end

-- A grant that was used late counts from now.
function rates.redate(gate, cost, granted_at)
  remove_from_window(gate, cost, granted_at)
  add_to_window(gate, cost)
end

-- The API refused a call granted at `granted_at`. Restart paced at `resume_at`, and slower if adaptive.
function rates.back_off(gate, resume_at, granted_at)
  local state = gate.state
  -- Calls that were already on their way at the last cut say nothing new.
  if gate.rate.adaptive and gate.size > 0 and not (state.cut and granted_at < state.cut.at) then
    -- What the window holds is about what the API accepted.
    local current = share(gate)
    local accepted = max(current / 2, min(current, rates.total(gate) / gate.size))
    state.cut = { share = max(0.92 * accepted, 1 / gate.size), at = resume_at }
    set_pace(gate)
  end
  state.credit = nil
  set_tat(gate, max(state.tat or 0, resume_at + max(0, gate.burst - 1) * gate.interval))
end

return rates
