// A record is one string, in one of two forms:
//
//   running <token> <ttlMs> <fingerprint>\n<journal>
//   done <fingerprint>\n<answer>
//
// A running record expires `ttlMs` after its lease does, so the lease is whatever the key's own TTL has
// beyond `ttlMs`. Renewing is then a PEXPIRE, which a Redis that is out of memory still accepts.

/**
 * Runs one call for each key. ARGV holds each call's name and then its arguments. A reply is 0 or 1,
 * nil for no record, a finished record, [running record, lapsed], or [error message]. On a replica the whole
 * batch fails, as any write would, so that the client's `reconnectOnError` sees it.
 */
export const BATCH_SCRIPT = `
local call, sub = redis.call, string.sub

local function is_owner(record, token)
  return record and sub(record, 1, #token + 9) == 'running ' .. token .. ' '
end

local function ttl_of(record)
  return tonumber(string.match(record, '^running %S+ (%d+) ') or '')
end

local function has_lapsed(key, record)
  local ttl = ttl_of(record)
  return ttl and call('PTTL', key) <= ttl
end

local function read(key)
  local record = call('GET', key)
  if record and sub(record, 1, 8) == 'running ' then return { record, has_lapsed(key, record) and 1 or 0 } end
  return record
end

local function claim(key, record, px)
  local found = read(key)
  if not found then call('SET', key, record, 'PX', px) end
  return found
end

local function complete(key, token, done, px)
  local record = call('GET', key)
  if not is_owner(record, token) then return record == done and 1 or 0 end
  call('SET', key, done, 'PX', px)
  return 1
end

local function take_over(key, token, previous, ttl, px)
  local record = call('GET', key)
  if is_owner(record, token) then return 1 end
  if not (is_owner(record, previous) and has_lapsed(key, record)) then return 0 end
  local _, rest = string.find(record, '^running %S+ %d+ ')
  call('SET', key, 'running ' .. token .. ' ' .. ttl .. sub(record, rest), 'PX', px)
  return 1
end

local function renew(key, token, lease)
  local record = call('GET', key)
  if not is_owner(record, token) then return 0 end
  return call('PEXPIRE', key, string.format('%.0f', lease + ttl_of(record)))
end

local function as_owner(key, token, ...)
  if not is_owner(call('GET', key), token) then return 0 end
  call(...)
  return 1
end

local function lapsed(key)
  local head = call('GETRANGE', key, 0, 255)
  return has_lapsed(key, head) and 1 or 0
end

local replies, at = {}, 1
for i = 1, #KEYS do
  local key, name, ok, reply = KEYS[i], ARGV[at]
  if name == 'claim' then
    ok, reply = pcall(claim, key, ARGV[at + 1], ARGV[at + 2]); at = at + 3
  elseif name == 'complete' then
    ok, reply = pcall(complete, key, ARGV[at + 1], ARGV[at + 2], ARGV[at + 3]); at = at + 4
  elseif name == 'read' then
    ok, reply = pcall(read, key); at = at + 1
  elseif name == 'renew' then
    ok, reply = pcall(renew, key, ARGV[at + 1], ARGV[at + 2]); at = at + 3
  elseif name == 'append' then
    ok, reply = pcall(as_owner, key, ARGV[at + 1], 'APPEND', key, ARGV[at + 2]); at = at + 3
  elseif name == 'release' then
    ok, reply = pcall(as_owner, key, ARGV[at + 1], 'DEL', key); at = at + 2
  elseif name == 'takeOver' then
    ok, reply = pcall(take_over, key, ARGV[at + 1], ARGV[at + 2], ARGV[at + 3], ARGV[at + 4]); at = at + 5
  else
    ok, reply = pcall(lapsed, key); at = at + 1
  end
  if not ok then
    reply = { type(reply) == 'table' and reply.err or tostring(reply) }
    if string.find(reply[1], 'READONLY') then return redis.error_reply('READONLY this server is a replica') end
  end
  replies[i] = reply
end
return replies
`

/** A client with `stringNumbers` gives 0 and 1 as text. */
type Flag = 0 | 1 | '0' | '1'

export type Reply = Flag | null | string | [record: string, lapsed: Flag] | [error: string]

export type Call =
  | [key: string, name: 'claim', record: string, px: string]
  | [key: string, name: 'complete', token: string, record: string, px: string]
  | [key: string, name: 'read' | 'lapsed']
  | [key: string, name: 'renew', token: string, leaseMs: string]
  | [key: string, name: 'append', token: string, text: string]
  | [key: string, name: 'release', token: string]
  | [key: string, name: 'takeOver', token: string, previousToken: string, ttlMs: string, px: string]
