import { fork } from 'node:child_process'
import { createHmac } from 'node:crypto'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import Fastify from 'fastify'
import t from 'tap'
import { countRows } from '../support/clients.js'
import { until } from '../support/until.js'
import { exampleLoader, examplesOf, SECRETS } from './examples.js'
import { ROOT, userProject } from './project.js'
import { assertReplays, post, send, usePostgres } from './recipe-apps.js'

const PAGE = 'docs/guide.md'
const TABLE = /```sql\n([^]*?)```/.exec(readFileSync(join(ROOT, PAGE), 'utf8'))[1]
const load = exampleLoader(t, PAGE)

// The consumer is called through a GET route, which the plugin does not protect.
const SERVER = `
  import { app } from './app.js'
  import { onOrderImported } from './consumer.js'
  import './postgres-route.js'
  import './orm-route.js'
  import './provider-route.js'
  import './checkout-route.js'
  app.get('/deliver', ({ user }) => onOrderImported({ id: 'message-1', owner: user.sub, cents: 1 }))
  process.on('disconnect', () => process.exit(1))
  process.send(await app.listen({ host: '127.0.0.1', port: 0 }))`

function bearer (sub: string) {
  const text = [{ alg: 'HS256', typ: 'JWT' }, { sub, jti: Math.random() }].map(part => Buffer.from(JSON.stringify(part)).toString('base64url')).join('.')
  return `Bearer ${text}.${createHmac('sha256', SECRETS.JWT_SECRET).update(text).digest('base64url')}`
}

/** A provider that can refuse a call, lose or hold its answer, and forget its idempotency keys. */
async function startProvider (t) {
  const provider = { charges: [], byKey: new Map(), calls: 0, refusal: null, losesAnswer: false, holdsAnswer: (_charge) => false }
  const app = Fastify({ forceCloseConnections: true })
  t.teardown(() => app.close())
  app.get('/charges', async ({ query }) => provider.charges.filter(({ reference }) => reference === query.reference))
  app.post('/charges', async ({ body, headers: { 'idempotency-key': key } }, reply) => {
    provider.calls++
    if (provider.refusal !== null) return reply.code(provider.refusal).send({})
    if (!provider.byKey.has(key)) {
      provider.byKey.set(key, { id: `ch_${provider.charges.length}`, ...body })
      provider.charges.push(provider.byKey.get(key))
    }
    if (provider.holdsAnswer(body)) return reply
    return provider.losesAnswer ? reply.code(504).send({}) : provider.byKey.get(key)
  })
  process.env.PROVIDER_URL = await app.listen({ host: '127.0.0.1', port: 0 })
  return provider
}

t.test('a payment provider', async t => {
  const provider = await startProvider(t)
  const pool = await usePostgres(t, TABLE)
  await load(t, 'provider-route.ts')
  const { app } = await load(t, 'app.ts')
  const order = (key, cents = 500) => post(app, '/charges', key, { cents }, { authorization: bearer('acme') })
  t.beforeEach(() => { Object.assign(provider, { charges: [], calls: 0, refusal: null, losesAnswer: false }) })

  await t.test('is paid once, even if the store loses the record', async t => {
    const first = await order('lost')
    assertReplays(t, first, await order('lost'))
    await pool.query('TRUNCATE idempotency_keys')
    t.equal((await order('lost')).text, first.text)
    t.same([provider.calls, provider.charges.length], [2, 1])
  })

  await t.test('is paid once, even if it has forgotten its key before the retry', async t => {
    provider.losesAnswer = true
    t.equal((await order('late')).status, 500)
    provider.losesAnswer = false
    provider.byKey.clear()
    t.has((await order('late')).json(), { chargeId: 'ch_0' })
    t.equal(provider.charges.length, 1)
  })

  for (const status of [400, 402]) {
    await t.test(`its ${status} is a final decline`, async t => {
      provider.refusal = status
      assertReplays(t, await order(`key-${status}`), await order(`key-${status}`), 402)
      t.equal(provider.calls, 1)
    })
  }

  for (const status of [401, 404, 409, 429, 503]) {
    await t.test(`its ${status} is not stored, and the key stays bound to its request`, async t => {
      provider.refusal = status
      t.equal((await order(`key-${status}`)).status, 500)
      provider.refusal = null
      t.equal((await order(`key-${status}`, 1)).status, 422)
      t.equal((await order(`key-${status}`)).status, 201)
      t.equal(provider.charges.length, 1)
    })
  }
})

t.test('an app with several plugins takes a login without a key, and protects its API', async t => {
  await usePostgres(t, TABLE)
  const { app } = await load(t, 'layout.ts')
  const login = async () => ({ authorization: `Bearer ${(await send(app, '/auth/login', undefined)).json().token}` })
  const cart = headers => post(app, '/v1/carts', 'key', {}, headers)
  const guest = await login()
  assertReplays(t, await cart(guest), await cart(guest))
  t.has(await cart(await login()), { status: 201, replayed: false }, 'another guest has its own keys')
  t.equal((await cart({})).status, 401)
})

t.test('each kind of handler takes effect once when its server is killed halfway', async t => {
  const provider = await startProvider(t)
  const pool = await usePostgres(t, TABLE)
  const { folder } = userProject(t, { ...examplesOf(PAGE), [join(PAGE, 'server.ts')]: SERVER })
  async function startServer () {
    const child = fork(join(folder, PAGE, 'server.ts'), { execArgv: ['--import', 'tsx'] })
    t.teardown(() => child.kill('SIGKILL'))
    const [origin] = await once(child, 'message')
    // Each request is made by a caller of its own name, with a new token.
    const send = (name: string, path: string, cents = 500) => fetch(origin + path, {
      headers: { authorization: bearer(name), 'idempotency-key': 'key', 'content-type': 'application/json' },
      ...(path !== '/deliver' && { method: 'POST', body: JSON.stringify({ cents }) })
    })
    return { child, send }
  }
  const [doomed, survivor] = await Promise.all([startServer(), startServer()])

  // The lock stops each write, and the provider charges 1 cent without answering.
  const blocker = await pool.connect()
  await blocker.query('BEGIN; LOCK orders')
  provider.holdsAnswer = ({ cents }) => cents === 1
  const retried: Array<[string, string, number?]> = [['tx', '/orders'], ['orm', '/orm-orders'], ['provider', '/charges', 1], ['job', '/deliver']]
  const forgotten: typeof retried = [['charged', '/checkouts'], ['charging', '/checkouts', 1]]
  for (const request of [...retried, ...forgotten]) doomed.send(...request).catch(() => {})
  const blocked = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
  await until(async () => provider.charges.length === 3 && await countRows(pool, blocked) === 4)
  doomed.child.kill('SIGKILL')
  await once(doomed.child, 'exit')
  provider.holdsAnswer = () => false
  provider.byKey.clear()
  await blocker.query('ROLLBACK')
  blocker.release()

  t.equal((await survivor.send('orm', '/orm-orders')).status, 409, 'a retry gets 409 until the lease ends')
  t.same(await Promise.all(retried.map(request => until(async () => {
    const { status } = await survivor.send(...request)
    return status !== 409 && status
  }, 60_000))), [201, 201, 201, 200])
  await until(async () => await countRows(pool, 'orders WHERE charge_id IS NOT NULL') === forgotten.length)
  for (const request of forgotten) {
    const replay = await until(async () => await survivor.send(...request).then(answer => answer.status !== 409 && answer))
    t.same([replay.status, replay.headers.get('idempotent-replayed')], [201, 'true'])
  }
  const { rows } = await pool.query('SELECT owner FROM orders ORDER BY owner')
  t.same(rows.map(({ owner }) => owner), ['charged', 'charging', 'job', 'orm', 'tx'])
  t.equal(provider.charges.length, 3)
})
