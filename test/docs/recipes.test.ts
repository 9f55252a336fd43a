import { createHmac } from 'node:crypto'
import t from 'tap'
import { startProvider } from '../integration/provider.js'
import { countRows, pgPool, redisClient } from '../support/clients.js'
import { postgresDatabase, redisDatabase } from '../support/servers.js'
import { exampleLoader, SECRETS } from './examples.js'

const load = exampleLoader(t, 'docs/recipes.md')

const post = (app, url, key, payload = {}, headers = {}) => app.inject({ method: 'POST', url, payload, headers: { 'idempotency-key': key, ...headers } })

async function useRedis (t) {
  return (process.env.REDIS_URL = (await redisDatabase(t)).url)
}

async function usePostgres (t) {
  const pool = pgPool(t, process.env.DATABASE_URL = (await postgresDatabase(t)).url)
  await pool.query(`
    CREATE TABLE orders (id serial PRIMARY KEY, cents integer NOT NULL);
    CREATE TABLE outbox (id serial PRIMARY KEY, topic text NOT NULL, payload jsonb NOT NULL);
    CREATE TABLE events (id text, type text)`)
  return pool
}

function assertReplays (t, first, retry, statusCode = 201) {
  t.has(first, { statusCode, headers: { 'idempotent-replayed': undefined } })
  t.has(retry, { statusCode, body: first.body, headers: { 'idempotent-replayed': 'true' } })
}

t.test('a provider is paid once, even if the store loses the record', async t => {
  const provider = await startProvider()
  t.teardown(provider.close)
  process.env.PROVIDER_URL = provider.url
  const redis = redisClient(t, await useRedis(t))
  const { app } = await load(t, 'provider.ts')
  const first = await post(app, '/orders', 'a')
  assertReplays(t, first, await post(app, '/orders', 'a'))
  await redis.flushall()
  t.equal((await post(app, '/orders', 'a')).body, first.body)
  t.same([provider.calls.length, provider.charges.length], [2, 1])
})

t.test('JWT callers', async t => {
  await useRedis(t)
  const { app } = await load(t, 'jwt.ts')
  const as = claims => post(app, '/transfers', 'a', {}, { authorization: `Bearer ${app.jwt.sign(claims)}` })
  assertReplays(t, await as({ sub: 'acme', jti: 1 }), await as({ sub: 'acme', jti: 2 }))
  t.equal((await as({ sub: 'globex' })).json().from, 'globex', 'another caller has its own key space')
  t.equal((await post(app, '/transfers', 'a')).statusCode, 401)
})

t.test('webhooks', async t => {
  const pool = await usePostgres(t)
  const { app } = await load(t, 'webhooks.ts')
  const deliver = (payload, secret = SECRETS.WEBHOOK_SECRET) => app.inject({
    method: 'POST', url: '/webhooks', payload, headers: { 'x-signature': createHmac('sha256', secret).update(JSON.stringify(payload)).digest('hex') }
  })
  t.equal((await deliver({ id: 'evt_1', type: 'unsigned' }, 'wrong')).statusCode, 401)
  assertReplays(t, await deliver({ id: 'evt_1', type: 'paid', attempt: 1 }), await deliver({ id: 'evt_1', type: 'paid', attempt: 2 }), 204)
  await deliver({ id: 'evt_2', type: 'paid' })
  t.same((await pool.query('SELECT id FROM events ORDER BY id')).rows, [{ id: 'evt_1' }, { id: 'evt_2' }])
})

for (const name of ['drizzle.ts', 'kysely.ts', 'outbox.ts']) {
  t.test(`${name} writes in the answer's transaction`, async t => {
    const pool = await usePostgres(t)
    const { app, relay } = await load(t, name)
    const first = await post(app, '/orders', 'a', { cents: 500 })
    assertReplays(t, first, await post(app, '/orders', 'a', { cents: 500 }))
    t.same(first.json(), { id: 1, cents: 500 })

    await pool.query("ALTER TABLE idempotency_keys ADD CHECK (id <> 'doomed' OR answer IS NULL)")
    t.equal((await post(app, '/orders', 'doomed', { cents: 1 })).json().error, 'idempotency_commit_failed')
    t.equal(await countRows(pool, 'orders'), 1, 'an answer that cannot be stored takes its order with it')
    if (relay === undefined) return

    const published = []
    await t.rejects(relay(async () => { throw new Error('the broker is down') }))
    for (let i = 0; i < 2; i++) await relay(async message => published.push(message))
    t.same(published, [{ id: 1, topic: 'order.created', payload: first.json() }])
  })
}

t.test('failures replay', async t => {
  await useRedis(t)
  const { app } = await load(t, 'failures.ts')
  assertReplays(t, await post(app, '/payouts', 'a'), await post(app, '/payouts', 'a'), 500)
})

t.test('uploads', async t => {
  await useRedis(t)
  const { app } = await load(t, 'uploads.ts')
  function upload (lastByte: number) {
    const form = new FormData()
    form.set('receipt', new Blob([Buffer.alloc(200_000, 0xff), Uint8Array.of(lastByte)]), 'receipt.pdf')
    return post(app, '/receipts', 'a', form)
  }
  const first = await upload(0xfe)
  assertReplays(t, first, await upload(0xfe))
  t.equal(first.json().bytes, 200_001)
  t.equal((await upload(0xfd)).statusCode, 422)
})

t.test('a store of one\'s own passes the contract, and serves the plugin', async t => {
  const lines = t.capture(console, 'log', () => {})
  const { app } = await load(t, 'own-store.ts')
  t.ok(lines().length > 5)
  assertReplays(t, await post(app, '/orders', 'a'), await post(app, '/orders', 'a'), 200)
})
