-- Adds a gateway's news to the stream KEYS[1], and reads the others'.
-- ARGV[1], in MessagePack: {gateway, the last id that it read, its news}. The last two may be empty.
-- Returns {the last id read, the others' news...}.
local KEPT_MS = 2000

local gateway, last_read, news = unpack(cmsgpack.unpack(ARGV[1]))
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

if news ~= '' then
  redis.call('XADD', KEYS[1], 'MINID', string.format('%d', now - KEPT_MS), '*', gateway, news)
  redis.call('PEXPIRE', KEYS[1], KEPT_MS)
end

local answer = {last_read ~= '' and last_read or string.format('%d-0', now - 1)}
for _, entry in ipairs(redis.call('XRANGE', KEYS[1], '(' .. answer[1], '+')) do
  answer[1] = entry[1]
  if entry[2][1] ~= gateway then answer[#answer + 1] = entry[2][2] end
end
return answer
