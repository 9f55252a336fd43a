// The index of records that have no answer, for the option `indexUnfinished`. It is a sorted set of their keys, all
// with score 0, so that it can be paged by name. The batch script adds and removes members as it writes records.
//
// A process without the option does neither. So a sweep scans the key space a page at a time and adds what is missing,
// and a listing checks each member against its record. Both scripts reach keys that they were not given, which
// is why the option needs a server that holds every key.
import type { LapsedPage } from '../../core/store.js'
import type { Connection } from './connection.js'
import { type Script, script } from './script.js'

export const SCAN_COUNT = 1000
const PAGE_MEMBERS = 1000

// If no process has swept for this long, the index expires, and the next one to use it starts afresh.
const KEEP_MS = 3_600_000

// The first 256 bytes hold a running record's token and TTL. An answer can be a megabyte.
const TTL_OF = `
local function ttl_of(key)
  local head = redis.pcall('GETRANGE', key, 0, 255)
  return type(head) == 'string' and tonumber(string.match(head, '^running %S+ (%d+) ') or '')
end`

/** The state is `<building or ready> <SCAN's cursor>`. All processes share it, so a restart does not repeat the work. */
const SWEEP_SCRIPT = script(`${TTL_OF}
local index, state = KEYS[1], KEYS[2]
local phase, cursor = string.match(redis.call('GET', state) or 'building 0', '(%S+) (%S+)')
-- A full server lets a script go on writing once it has begun, and this write needs no memory.
redis.call('PEXPIRE', index, ${KEEP_MS})
local page = redis.call('SCAN', cursor, 'MATCH', ARGV[1], 'COUNT', ${SCAN_COUNT}, 'TYPE', 'string')
for _, key in ipairs(page[2]) do
  if ttl_of(key) then redis.call('ZADD', index, 0, key) end
end
if page[1] == '0' then phase = 'ready' end
redis.call('SET', state, phase .. ' ' .. page[1], 'PX', ${KEEP_MS})
return phase
`)

/** Returns nothing until the first sweep has ended. It removes the members whose record is finished or gone. */
const PAGE_SCRIPT = script(`${TTL_OF}
local index, state = KEYS[1], KEYS[2]
if not string.find(redis.call('GET', state) or '', '^ready') then return false end
local members = redis.call('ZRANGEBYLEX', index, '(' .. ARGV[1], '+', 'LIMIT', 0, ${PAGE_MEMBERS})
local keys, ages = {}, {}
for _, key in ipairs(members) do
  local ttl = ttl_of(key)
  local age = ttl and ttl - redis.call('PTTL', key)
  if not ttl then
    redis.pcall('ZREM', index, key)
  elseif age >= 0 then
    keys[#keys + 1], ages[#ages + 1] = key, age
  end
end
return { keys, ages, members[${PAGE_MEMBERS}] or false }
`)

type PageReply = null | [keys: string[], lapsedMs: number[], lastKey: string | null]

export function indexKeyOf (prefix: string): string {
  return `${prefix}@unfinished`
}

export function scanPatternOf (prefix: string): string {
  return `${prefix.replace(/[\\*?[\]]/g, '\\$&')}*`
}

export class UnfinishedIndex {
  readonly #connection: () => Connection
  readonly #prefix: string
  #cleanUpCursor: string | null = null

  constructor (connection: () => Connection, prefix: string) {
    this.#connection = connection
    this.#prefix = prefix
  }

  /** The cursor is a record's key. It resolves to null while the index may lack records that are older than it. */
  async page (cursor: string | null): Promise<LapsedPage | null> {
    const reply = await this.#evaluate<PageReply>(PAGE_SCRIPT, cursor ?? '')
    return reply && { ids: reply[0].map(key => key.slice(this.#prefix.length)), lapsedMs: reply[1], cursor: reply[2] }
  }

  /** Does one page of each kind of upkeep. It resolves to true while the first sweep is not over. */
  async maintain (): Promise<boolean> {
    if (await this.#evaluate(SWEEP_SCRIPT, scanPatternOf(this.#prefix)) !== 'ready') return true
    this.#cleanUpCursor = (await this.page(this.#cleanUpCursor))?.cursor ?? null
    return false
  }

  async #evaluate<Reply> (lua: Script, argument: string): Promise<Reply> {
    const connection = this.#connection()
    const key = indexKeyOf(this.#prefix)
    await connection.connect()
    return (await connection.evaluate<Reply>(lua, ['2', key, `${key}-sweep`, argument])).reply
  }
}
