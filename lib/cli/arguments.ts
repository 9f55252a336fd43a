import { parseArgs } from 'node:util'
import { MAX_TIMER_MS } from '../core/check-options.js'
import { UsageError } from './exit.js'

export const USAGE = `Usage: fastify-idempotency-key <command> [flags]

  inspect <key>     Show a key's state; with no answer, also its route, start time and step results
  list              List abandoned keys, one JSON object a line; with --all, released keys too
  release <key>     Declare that an abandoned request had no effect, so that a retry runs
  settle <key>      Declare how an abandoned request ended, so that retries get that answer
  migrate           Create or upgrade the Postgres table; with --print, only show the SQL

The key
  --scope <text>    The caller, if the key has a scope
  --name <text>     The name that was given to run, for a key that run made
  --id <id>         An id from "list", in place of the key, scope and name

The answer, for settle
  --status <code>   Required
  --body <text>     JSON, unless a Content-Type header is given; or --body-file <path>
  --header <line>   Such as "Location: /payments/1"; may be repeated
  --ttl-ms <ms>     How long it is kept (default: 24 h); for release, how long steps are (default: 30 days)

The store
  --url <url>       postgres://... or redis://... (default: DATABASE_URL or REDIS_URL)
  --store <kind>    postgres or redis, when both are set (default: IDEMPOTENCY_STORE)
  --table <name>, --schema <name>    As given to postgresStore
  --prefix <text>   As given to redisStore, after the client's keyPrefix if it has one
  --cluster         The URL is a node of a Redis Cluster
  --timeout-ms <ms> The limit on connecting and on one store call (default: 10 s)

If the app has encryptionKeys, set IDEMPOTENCY_ENCRYPTION_KEYS to the same keys, in base64 with commas between.

Exit codes: 0 done, 1 the store failed or the record is unreadable, 2 bad usage, 3 no such key or nothing changed`

const TEXT = { type: 'string' } as const
const SWITCH = { type: 'boolean' } as const
const POSTGRES_FLAGS = { url: TEXT, table: TEXT, schema: TEXT, 'timeout-ms': TEXT }
const STORE_FLAGS = { ...POSTGRES_FLAGS, store: TEXT, prefix: TEXT, cluster: SWITCH }
const KEY_FLAGS = { ...STORE_FLAGS, scope: TEXT, name: TEXT, id: TEXT }
const ANSWER_FLAGS = { status: TEXT, body: TEXT, 'body-file': TEXT, header: { ...TEXT, multiple: true } } as const

// A flag is refused where it would be ignored: `release --print` must not pass for a dry run.
const FLAGS_OF = {
  inspect: KEY_FLAGS,
  list: { ...STORE_FLAGS, all: SWITCH },
  release: { ...KEY_FLAGS, 'ttl-ms': TEXT },
  settle: { ...KEY_FLAGS, 'ttl-ms': TEXT, ...ANSWER_FLAGS },
  migrate: { ...POSTGRES_FLAGS, print: SWITCH }
} as const

type AllFlags = typeof FLAGS_OF.settle & typeof FLAGS_OF.list & typeof FLAGS_OF.migrate
export type Flags = ReturnType<typeof parseArgs<{ options: AllFlags }>>['values']

export interface Command {
  name: keyof typeof FLAGS_OF
  key: string | undefined
  flags: Flags
}

/** Null when help is asked for. */
export function parseCommand ([first = '', ...args]: string[]): Command | null {
  if (['help', '--help', '-h'].includes(first)) return null
  if (!Object.hasOwn(FLAGS_OF, first)) {
    throw new UsageError(`begin with a command: ${Object.keys(FLAGS_OF).join(', ')}. See --help`)
  }
  const name = first as Command['name']

  const options = { ...FLAGS_OF[name], help: { ...SWITCH, short: 'h' } }
  const { values, positionals } = parseArgs({ args, options, allowPositionals: true })
  if (values.help === true) return null
  const takesKey = 'id' in FLAGS_OF[name]
  if (positionals.length > (takesKey ? 1 : 0)) {
    throw new UsageError(`${name} takes ${takesKey ? 'one key' : 'no argument'}; a URL goes in --url`)
  }
  return { name, key: positionals[0], flags: values as Flags }
}

export function wholeNumber (flags: Flags, name: 'status' | 'ttl-ms' | 'timeout-ms'): number | undefined {
  const text = flags[name]
  if (text === undefined) return undefined
  const max = name === 'timeout-ms' ? MAX_TIMER_MS : Number.MAX_SAFE_INTEGER
  if (!/^\d+$/.test(text) || Number(text) < 1 || Number(text) > max) {
    throw new UsageError(`--${name} must be a whole number from 1 to ${max}`)
  }
  return Number(text)
}
