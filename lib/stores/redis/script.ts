// A record is one string, in one of two forms:
//
//   running <token> <ttlMs> <fingerprint>\n<journal>
//   done <fingerprint>\n<answer>
//
// A running record expires `ttlMs` after its lease does, so the lease is whatever the key's own TTL has
// beyond `ttlMs`. Renewing is then a PEXPIRE, which a Redis that is out of memory still accepts.

export interface Call {
  name: 'claim' | 'read' | 'lapsed' | 'takeOver' | 'renew' | 'append' | 'complete' | 'release'
  key: string
  /** The owner that the record must have; for a takeover, the previous one. Any word, where none is needed. */
  token: string
  /** The key's new TTL; for a renewal, just the lease. */
  px: number
  /** A whole record, journal text, or for a takeover the new `running <token> <ttlMs>`. */
  text: string
}

/** A client with `stringNumbers` gives 0 and 1 as text. */
type Flag = 0 | 1 | '0' | '1'

/** Null stands for no record, and text for a finished one. */
export type Reply = Flag | null | string | [runningRecord: string, lapsed: Flag] | [error: string]

// Lua copies and hashes every string that it makes, so a longer text is not worth cutting out of another.
const MAX_PACKED_LENGTH = 1024

/** ioredis spends more on an argument than Lua does on cutting one up, so short texts are packed into one. */
export function scriptArguments (calls: Call[]): string[] {
  const args = [`${calls.length}`]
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
  args.push(plan, packed, ...longTexts)
  return args
}

/** Runs one call for each key. On a replica the whole batch fails, so that the client's `reconnectOnError` sees it. */
export const BATCH_SCRIPT = `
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

function calls.lapsed(key, record)
  return has_lapsed(key, record) and 1 or 0
end

function calls.read(key, record)
  if record and sub(record, 1, 8) == 'running ' then return { record, calls.lapsed(key, record) } end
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

local records, packed = call('MGET', unpack(KEYS)), ARGV[2]
local replies, touched, i, at, next_long = {}, {}, 0, 1, 3
for name, token, px, length in string.gmatch(ARGV[1], '(%S+) (%S+) (%S+) (%S+) ') do
  i = i + 1
  local key, record, text = KEYS[i], records[i]
  if length == 'long' then
    text, next_long = ARGV[next_long], next_long + 1
  else
    local stop = at + length
    text, at = sub(packed, at, stop - 1), stop + 1
  end
  if touched[key] then record = call('MGET', key)[1] end
  touched[key] = true

  local ok, reply = pcall(calls[name], key, record, token, px, text)
  if not ok then
    reply = { type(reply) == 'table' and reply.err or tostring(reply) }
    if string.find(reply[1], 'READONLY') then return redis.error_reply('READONLY this server is a replica') end
  end
  replies[i] = reply
end
return replies
`
