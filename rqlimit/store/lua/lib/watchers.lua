-- Who waits for what. A topic is a job's id, or "\2" and the name of a stream that someone follows.
--
-- A subscription is served once, by an entry in the reply stream of each reader that made it.

local space = require("space")

local WATCHERS = space.prefix .. "watchers"
local REPLIES_TTL_MS = "120000" -- Readers watch again sooner than this, so expiry loses nothing.
local FOLLOWED = "+" -- stands among a job's readers when someone follows its updates
local topics, news
local watchers = {}

space.on_begin(function()
  topics, news = {}, {}
end)

function watchers.subscribe(topic, reader)
  local readers = redis.call("HGET", WATCHERS, topic) or " "
  if not string.find(readers, " " .. reader .. " ", 1, true) then
    redis.call("HSET", WATCHERS, topic, readers .. reader .. " ")
  end
end

function watchers.publish(topic, message)
  if not news[topic] then
    topics[#topics + 1] = topic
  end
  news[topic] = message
end

function watchers.stream_topic(stream)
  return "\2" .. stream
end

-- Followers watch the job as well, so this subscription goes when the job ends, even with no update.
function watchers.follow_updates(id, reader)
  watchers.subscribe(watchers.stream_topic("updates:" .. id), reader)
  watchers.subscribe(id, FOLLOWED)
end

space.on_commit("watchers", function()
  if not topics[1] then
    return
  end
  local served, replies = {}, {}
  for index, readers in ipairs(space.bulk("HMGET", WATCHERS, topics)) do
    if readers then
      local topic = topics[index]
      served[#served + 1] = topic
      for reader in string.gmatch(readers, "%S+") do
        if reader == FOLLOWED then
          served[#served + 1] = watchers.stream_topic("updates:" .. topic)
        else
          local fields = space.slot(replies, reader)
          fields[#fields + 1] = topic
          fields[#fields + 1] = news[topic]
        end
      end
    end
  end
  space.bulk("HDEL", WATCHERS, served)
  for reader, fields in pairs(replies) do
    local stream = space.prefix .. "replies:" .. reader
    for first = 1, #fields, 1000 do
      redis.call("XADD", stream, "*", unpack(fields, first, math.min(first + 999, #fields)))
    end
    redis.call("PEXPIRE", stream, REPLIES_TTL_MS)
  end
end)

return watchers
