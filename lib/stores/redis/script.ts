// A record is one string, in one of two forms:
//
//   running <token> <ttlMs> <fingerprint>\n<journal>
//   done <fingerprint>\n<answer>
//
// A running record expires `ttlMs` after its lease does, so the lease is whatever the key's own TTL has
// beyond `ttlMs`. Renewing is then a PEXPIRE, which a Redis that is out of memory still accepts.
import { createHash } from 'node:crypto'
import { MAX_REPLY_BYTES } from '../batcher.js'

export const REPLICA_MEMORY_SECONDS = 30

export interface Script {
  lua: string
  sha: string
}

export interface Call {
  name: 'claim' | 'read' | 'lapsed' | 'takeOver' | 'renew' | 'append' | 'complete' | 'release'
  key: string
  /** The owner that the record must have; for a takeover, the previous one. Any word, where none is needed. */
  token: string
  /** The key's new TTL; for a renewal, just the lease. */
  px: number
  /** A whole record, journal text, or for a takeover the new `running <token> <ttlMs>`. */
  text: string
  /** A Cluster has redirected the call to a node that is still importing its slot. */
  asking: boolean
}

type Flag = 0 | 1

/** Null stands for no record, and text for a finished one. A number is a flag, or the answer to `lapsed`. */
export type Reply = number | null | string | [runningRecord: string, lapsed: Flag] | [error: string]

/** Calls past the end of `replies` were not run, because the reply was full. */
export type BatchReply = [connectedReplicas: number | null, ...replies: Reply[]]

// Lua copies and hashes every string that it makes, so a longer text is not worth cutting out of another.
const MAX_PACKED_LENGTH = 1024

/**
 * ioredis spends more on an argument than Lua does on cutting one up, so short texts are packed into one.
 * `replicas` is how many are expected, or null if the script need not look for any. Unless `maxRecordBytes` is 0, the
 * script runs nothing when its first record is larger. `indexKey` names the index of unfinished records, if there is one.
 */
export function scriptArguments (
  calls: Call[], replicas: number | null, maxRecordBytes: number, indexKey?: string
): string[] {
  const args = [`${calls.length + (indexKey === undefined ? 0 : 1)}`]
  const longTexts: string[] = []
  let plan = ''
  let packed = ''
  for (const { name, key, token, px, text } of calls) {
    args.push(key)
    if (text.length > MAX_PACKED_LENGTH) {
      plan += `${name} ${token} ${px} long `
      longTexts.push(text)
    } else {
      plan += `${name} ${token} ${px} ${Buffer.byteLength(text)} `
      // The space keeps half a surrogate pair from joining with another text's, which would shift every length.
      packed += `${text} `
    }
  }
  if (indexKey !== undefined) args.push(indexKey)
  args.push(plan, packed, `${replicas ?? '-'}`, `${maxRecordBytes}`, `${calls.length}`, ...longTexts)
  return args
}

export function script (lua: string): Script {
  return { lua, sha: createHash('sha1').update(lua).digest('hex') }
}

// A replica that is still copying the data set cannot confirm a write. One that has fallen silent stays in INFO
// for a minute by default, so its lag, the seconds since it last spoke, says when it was last seen.
// Redis takes the lag from two clocks, so at the turn of a second it can be -1.
const CONNECTED_REPLICAS = `
local function connected_replicas(info)
  local replicas = {}
  if string.find(info, 'connected_slaves:0', 1, true) then return replicas end
  for address, lag in string.gmatch(info, ':(ip=%S-),state=online,%S-lag=(%-?%d+)') do
    lag = math.max(0, tonumber(lag))
    if lag < ${REPLICA_MEMORY_SECONDS} then replicas[#replicas + 1] = { address = address, lag = lag } end
  end
  return replicas
end`

/**
 * Returns how many replicas the primary has had lately. The list is kept in a key, so that a process that starts
 * while a replica is away, and a primary that has restarted or been promoted, still know of that replica.
 */
export const REPLICAS_SCRIPT = script(`${CONNECTED_REPLICAS}
local info = redis.call('INFO', 'replication')
local connected = connected_replicas(info)
local text = KEYS[1] and redis.call('GET', KEYS[1])
if not KEYS[1] or (not text and #connected == 0) then return #connected end

local now = tonumber(redis.call('TIME')[1])
local oldest = now - ${REPLICA_MEMORY_SECONDS}
local list = text and cjson.decode(text) or { seen = {}, promoted = 0 }

-- After a promotion, one of the listed replicas is this server, which does not know its own address.
if list.replid and list.replid == string.match(info, 'master_replid2:(%x+)') then
  for _, time in pairs(list.seen) do list.promoted = math.max(list.promoted, math.min(time, now)) end
end
list.replid = string.match(info, 'master_replid:(%x+)')

local taken = {}
for _, replica in ipairs(connected) do
  -- Replicas behind one NAT address can look alike.
  local name = replica.address
  while taken[name] do name = name .. '+' end
  taken[name], list.seen[name] = true, now - replica.lag
end

local count = 0
for name, time in pairs(list.seen) do
  if time > oldest then list.seen[name], count = math.min(time, now), count + 1 else list.seen[name] = nil end
end

-- A full or read-only server refuses the write, and the count is still right.
local updated = cjson.encode(list)
if count > 0 and updated ~= text then redis.pcall('SET', KEYS[1], updated, 'EX', ${REPLICA_MEMORY_SECONDS}) end
return math.max(#connected, list.promoted > oldest and count - 1 or count)
`)

/** Runs one call for each key, until the reply is full. On a replica the whole batch fails. */
export const BATCH_SCRIPT = script(`${CONNECTED_REPLICAS}
local call, sub = redis.call, string.sub
local calls = {}

local function is_owner(record, token)
  return record and sub(record, 1, #token + 9) == 'running ' .. token .. ' '
end

local function ttl_of(record)
  return tonumber(record and string.match(record, '^running %S+ (%d+) ') or '')
end

local function has_lapsed(key, record)
  local ttl = ttl_of(record)
  return ttl and call('PTTL', key) <= ttl
end

local function as_owner(record, token, ...)
  if not is_owner(record, token) then return 0 end
  call(...)
  return 1
end

-- How long ago the lease lapsed. It is negative for a record that has an owner or an answer.
function calls.lapsed(key, record)
  local ttl = ttl_of(record)
  return ttl and ttl - call('PTTL', key) or -1
end

function calls.read(key, record)
  if record and sub(record, 1, 8) == 'running ' then return { record, has_lapsed(key, record) and 1 or 0 } end
  return record
end

function calls.claim(key, record, _, px, text)
  if record then return calls.read(key, record) end
  -- MGET also gives nothing for a key of another type, and GET then says so.
  return not call('SET', key, text, 'NX', 'PX', px) and call('GET', key)
end

function calls.complete(key, record, token, px, text)
  return record == text and 1 or as_owner(record, token, 'SET', key, text, 'PX', px)
end

function calls.takeOver(key, record, previous, px, head)
  if record and sub(record, 1, #head + 1) == head .. ' ' then return 1 end
  if not has_lapsed(key, record) then return 0 end
  local _, rest = string.find(record, '^running %S+ %d+ ')
  return as_owner(record, previous, 'SET', key, head .. sub(record, rest), 'PX', px)
end

function calls.renew(key, record, token, lease)
  return as_owner(record, token, 'PEXPIRE', key, string.format('%.0f', lease + (ttl_of(record) or 0)))
end

function calls.append(key, record, token, _, text) return as_owner(record, token, 'APPEND', key, text) end
function calls.release(key, record, token) return as_owner(record, token, 'DEL', key) end

local packed, expected, max_record = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
if max_record > 0 and (tonumber(redis.pcall('STRLEN', KEYS[1])) or 0) > max_record then return { false } end
local connected = expected and #connected_replicas(call('INFO', 'replication')) or false

local records, fetched, room, largest = {}, 0, ${MAX_REPLY_BYTES}, 1

-- One MGET is cheaper than many GETs, but copies every record into Lua, so it takes only as many as may fit.
local function fetch()
  local count = fetched == 0 and 2 or math.min(32, math.ceil(room / largest))
  for _, record in ipairs(call('MGET', unpack(KEYS, fetched + 1, math.min(#KEYS, fetched + count)))) do
    fetched = fetched + 1
    records[fetched] = record
  end
end

local index, begun, ended = KEYS[ARGV[5] + 1], {}, {}
local replies, touched, i, at, next_long = { connected }, {}, 0, 1, 6
for name, token, px, length in string.gmatch(ARGV[1], '(%S+) (%S+) (%S+) (%S+) ') do
  if room <= 0 then break end
  i = i + 1
  if i > fetched then fetch() end
  local key, record, text = KEYS[i], records[i]
  if length == 'long' then
    text, next_long = ARGV[next_long], next_long + 1
  else
    local stop = at + length
    text, at = sub(packed, at, stop - 1), stop + 1
  end
  if touched[key] then record = call('MGET', key)[1] end
  touched[key] = true
  if record then
    room = room - #record
    if #record > largest then largest = #record end
  end

  local ok, reply = pcall(calls[name], key, record, token, px, text)
  if not ok then
    reply = { type(reply) == 'table' and reply.err or tostring(reply) }
    if string.find(reply[1], 'READONLY') then return redis.error_reply('READONLY this server is a replica') end
  elseif index then
    if name == 'claim' and not reply then
      begun[#begun + 1], begun[#begun + 2] = '0', key
    elseif reply == 1 and (name == 'complete' or name == 'release') then
      ended[#ended + 1] = key
    end
  end
  replies[i + 1] = reply
end

-- Members are removed first, because a key may be freed and claimed again in one batch, and a listing drops a member
-- that is left over. A fault in the index must not fail calls that have already been made.
if #ended > 0 then redis.pcall('ZREM', index, unpack(ended)) end
if #begun > 0 then redis.pcall('ZADD', index, unpack(begun)) end

-- WAIT covers the replication stream only up to this connection's last write, and what the batch found may be
-- newer. Setting one record's TTL to what it already is moves that point to the present.
if expected and expected + connected > 0 then
  for j = 1, i do
    local ttl = records[j] and tonumber(redis.pcall('PTTL', KEYS[j]))
    if ttl and ttl > 0 then
      local result = redis.pcall('PEXPIRE', KEYS[j], string.format('%.0f', ttl))
      if type(result) == 'table' then return result end
      break
    end
  end
end
return replies
`)
