import { Redis } from 'ioredis'
import t from 'tap'
import { memoryStore, postgresMigrationSql } from '../../lib/index.js'
import { indexPageSql } from '../../lib/stores/postgres/listing.js'
import { namesOf } from '../../lib/stores/postgres/names.js'
import { troubledApp } from '../integration/troubled-app.js'
import { pgPool } from '../support/clients.js'
import { startFaultProxy } from '../support/fault-proxy.js'
import { newClaim } from '../support/open-store.js'
import { until } from '../support/until.js'
import { type Client, settled, times } from './client.js'
import { type Backend, backend, startApp, startProcess, testOnEachStore } from './harness.js'

async function gauges (api: Client) {
  const { status, text } = await api.send('/metrics')
  const lines = text.matchAll(/^idempotency_unresolved_(\w+) (\S+)$/gm)
  return { status, ...Object.fromEntries([...lines].map(([, name, value]) => [name, Number(value)])) } as any
}

const counted = (api: Client) => until(() => gauges(api).then(found => found.up === 1 && found))

function redisOf (t, db: Backend) {
  const redis = new Redis(db.env.REDIS_URL!)
  t.teardown(() => redis.disconnect())
  return redis
}

/** Writes records as version 0.1.0 does. Those with no answer lost their lease an hour ago. */
async function leave (t, db: Backend, name: string, count: number, isFinished = false) {
  if (db.store === 'redis') {
    const record = isFinished ? 'done v1.a\n201 empty\n' : 'running token 7200000 v1.a\n'
    return redisOf(t, db).eval("for i = 1, ARGV[1] do redis.call('SET', ARGV[2] .. i, ARGV[3], 'PX', 3600000) end",
      0, count, `idempotency:${name}`, record)
  }
  await db.sql(postgresMigrationSql())
  await db.sql(`INSERT INTO idempotency_keys (id, token, fingerprint, lease_until, expires_at, reap_after, answer)
    SELECT $1::text || i, 'token', 'v1.a', now() - interval '1 hour', now() + interval '1 hour', now() + interval '1 hour', $3
    FROM generate_series(1, $2) i`, [name, count, isFinished ? '201 empty\n' : null])
}

const indexIsValid = async (db: Backend) =>
  (await db.sql("SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('idempotency_keys_unfinished')"))[0]?.indisvalid

testOnEachStore('the key of a killed instance counts until its retry, and a running key does not', async (t, db) => {
  const env = { ...db.env, IDEMPOTENCY_LEASE_MS: '1000' }
  const [api, doomed] = await Promise.all([startApp(t, env), startProcess(t, env)])
  if (db.store === 'redis') await until(() => api.app.redis.get('idempotency:@unfinished-sweep'))
  const { paymentId } = (await api.pay('finished')).json
  const gate = await db.gate('refunds')
  const lost = t.rejects(doomed.refund(paymentId, 'lost', 1))
  await gate.reached()
  t.strictSame(await gauges(api), { status: 200, keys: 0, oldest_age_seconds: 0, up: 1 })

  await doomed.stop('SIGKILL')
  await lost
  await gate.open()
  await until(async () => (await gauges(api)).oldest_age_seconds > 0)
  t.has(await gauges(api), { keys: 1, up: 1 })
  t.equal((await settled(() => api.refund(paymentId, 'lost', 1))).status, 201)
  await until(async () => (await gauges(api)).keys === 0)
})

testOnEachStore('keys that 0.1.0 left count, over many pages and up to 10,000', async (t, db) => {
  await leave(t, db, 'finished', 500, true)
  await leave(t, db, 'old', 1100)
  const api = await startApp(t, db.env)
  const before = await counted(api)
  t.has(before, { keys: 1100 })
  t.ok(before.oldest_age_seconds >= 3600 && before.oldest_age_seconds < 3700, `${before.oldest_age_seconds} s`)

  await until(async () => db.store === 'redis'
    ? (await api.app.redis.get('idempotency:@unfinished-sweep'))?.startsWith('ready')
    : indexIsValid(db))
  t.has(await counted(api), { keys: 1100 }, 'through the index too')
  await leave(t, db, 'flood', 9500)
  // The sweep would take a minute to find so many.
  if (db.store === 'redis') await api.app.redis.zadd('idempotency:@unfinished', ...times(9500, i => [0, `idempotency:flood${i + 1}`]).flat())
  t.has(await counted(api), { keys: 10_000 })
})

testOnEachStore('a store fault leaves the gauges out, and the rest in', async (t, db) => {
  const variable = db.store === 'redis' ? 'REDIS_URL' : 'DATABASE_URL'
  const proxy = await startFaultProxy(db.env[variable]!)
  t.teardown(proxy.close)
  await leave(t, db, 'old', 1)
  const api = await startApp(t, { ...db.env, [variable]: proxy.url })
  for (const fault of ['hang', 'refuse'] as const) {
    await until(async () => (await gauges(api)).keys === 1)
    await proxy[fault]()
    t.strictSame(await gauges(api), { status: 200, up: 0 }, fault)
    await proxy.heal()
  }
  await until(async () => (await gauges(api)).keys === 1)
})

t.test('postgres: an interrupted build is repeated without blocking payments, and a page reads no finished row', async t => {
  const db = await backend(t, 'postgres')
  await leave(t, db, 'finished', 50_000, true)
  await leave(t, db, 'old', 3)
  await t.rejects(db.sql('CREATE UNIQUE INDEX CONCURRENTLY idempotency_keys_unfinished ON idempotency_keys (token)'))
  const writer = await pgPool(t, db.env.DATABASE_URL).connect()
  await writer.query("BEGIN; DELETE FROM idempotency_keys WHERE id = 'finished1'")
  const api = await startApp(t, db.env)
  const payments = await Promise.all(times(100, i => settled(() => api.pay(`k${i}`))))
  t.ok(payments.every(({ status }) => status === 201))
  t.equal(await indexIsValid(db), false, 'the build still waits for the open transaction')
  await writer.query('COMMIT').finally(() => writer.release())
  await until(() => indexIsValid(db))

  t.has(await counted(api), { keys: 3 })
  const explain = indexPageSql(namesOf({}), null).replace('SELECT', 'EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT')
  const { Plan } = (await pgPool(t, db.env.DATABASE_URL).query(explain) as any).at(-1).rows[0]['QUERY PLAN'][0]
  const blocks = Plan['Shared Hit Blocks'] + Plan['Shared Read Blocks']
  t.ok(blocks < 40, `${blocks} blocks`)
})

t.test('redis: the index holds no finished key, and takes in what other processes do', async t => {
  const db = await backend(t, 'redis')
  const api = await startApp(t, db.env)
  const { redis } = api.app
  await until(() => redis.get('idempotency:@unfinished-sweep'))
  await Promise.all(times(50, i => api.pay(`k${i}`)))
  await until(async () => await redis.zcard('idempotency:@unfinished') === 0)
  await leave(t, db, 'old', 2)
  await until(async () => (await gauges(api)).keys === 2)
  await redis.del('idempotency:old1')
  t.has(await gauges(api), { keys: 1 })
  t.same(await redis.zrange('idempotency:@unfinished', 0, '-1'), ['idempotency:old2'])
})

t.test('a store with the interface of 0.1.0 gives a count and no age', async t => {
  const store = memoryStore()
  const { app } = await troubledApp(t, { store })
  for (const id of ['lapsed', '@start-up-1']) await store.claim(newClaim(id, { leaseMs: 0 }))
  t.match(await app.idempotency.countUnresolved(), { count: 1, oldestAgeMs: Number })
  const listLapsed = store.listLapsed.bind(store)
  store.listLapsed = async cursor => ({ ids: (await listLapsed(cursor)).ids, cursor: null })
  t.strictSame(await app.idempotency.countUnresolved(), { count: 1, oldestAgeMs: null })
  await t.rejects(app.idempotency.countUnresolved({ signal: AbortSignal.abort() }), { name: 'AbortError' })
})
