import fastifyPostgres from '@fastify/postgres'
import fastifyRedis from '@fastify/redis'
import { Redis } from 'ioredis'
import { countRows, pgPool, redisClient } from '../support/clients.js'
import { startFaultProxy } from '../support/fault-proxy.js'
import { insertPayment, PAYMENTS_TABLE, payingApp, type PayingAppOptions } from '../support/paying-app.js'
import { postgresDatabase, redisDatabase } from '../support/servers.js'

export const TIMEOUT_MS = 1000
// For a loaded machine. Left to the drivers, these waits last over a minute, or for ever.
const SLACK_MS = 1500

export const STORES = ['Redis', 'Postgres'] as const
export type StoreKind = typeof STORES[number] | 'transactional'

interface RigOptions extends PayingAppOptions {
  /** A private server. Default: an empty database. */
  url?: string
  /** For the driver, which otherwise keeps its defaults. */
  client?: object
}

/** Two instances of an app: `shop` reaches the store through a fault proxy, and `other` directly. */
export async function rig (t, kind: StoreKind, { url, client, ...options }: RigOptions = {}) {
  url ??= (await (kind === 'Redis' ? redisDatabase : postgresDatabase)(t)).url
  const proxy = await startFaultProxy(url)
  t.teardown(proxy.close)
  const redis = kind === 'Redis' ? redisClient(t, url) : undefined
  const sql = kind === 'Redis' ? undefined : pgPool(t, url)
  await sql?.query(PAYMENTS_TABLE)

  const start = (url: string) => payingApp(t, {
    connect: app => kind === 'Redis' ? connectRedis(app, url, client) : app.register(fastifyPostgres, { connectionString: url, ...client }),
    timeoutMs: TIMEOUT_MS,
    ...(kind === 'transactional' && { transactional: true, effect: insertPayment }),
    ...options
  })
  const shop = await start(proxy.url)
  const other = await start(url)
  // The drivers' own goodbyes would wait on a connection that a test has left half open.
  t.teardown(async () => {
    await proxy.heal()
    proxy.reset()
  })
  // Opens the connections, and loads the script, whose text would match any call.
  await shop.payUntilAnswered('warm-up')
  return { shop, other, proxy, redis, sql, rows: (key: string) => countRows(sql, 'payments WHERE key = $1', [key]) }
}

// @fastify/redis would close its own client with QUIT, which fails if it crosses a connection's reset.
function connectRedis (app, url: string, options?: object) {
  const client = new Redis(url, { ...options })
  app.addHook('onClose', async () => client.disconnect())
  return app.register(fastifyRedis, { client })
}

/** Matches a store call of that kind on the wire, in either protocol. */
export function callTo (kind: 'claim' | 'read' | 'renew' | 'append' | 'complete' | 'release' | 'takeOver') {
  return new RegExp(`idempotency_${kind}_|${kind} \\S+ \\d+ \\d+ `)
}

/** `calls` is how many store calls, one after another, may run into the limit. */
export function assertInTime (t, { elapsedMs }, calls = 1) {
  t.ok(elapsedMs < calls * TIMEOUT_MS + SLACK_MS, `answered in ${Math.round(elapsedMs)} ms`)
}

export function assertUnavailable (t, answer, calls = 1) {
  t.has(answer, { status: 503, retryAfter: '1', body: { error: 'idempotency_store_unavailable' } })
  assertInTime(t, answer, calls)
}

/** The key was left neither stuck nor unknown. */
export async function assertPaysOnce (t, shop, key: string) {
  t.has(await shop.payUntilAnswered(key), { status: 201, replayed: false }, 'a retry runs')
  t.equal(shop.runs(key), 1)
}
