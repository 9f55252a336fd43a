import { text } from 'node:stream/consumers'
import fastifyMultipart from '@fastify/multipart'
import fastifyPostgres from '@fastify/postgres'
import Fastify from 'fastify'
import t from 'tap'
import { idempotencyPlugin } from '../../lib/index.js'
import { countRows } from '../support/clients.js'
import { exampleLoader } from './examples.js'
import { assertReplays, post, send, usePostgres, useRedis } from './recipe-apps.js'

const load = exampleLoader(t, 'docs/recipes.md')

/** Adds a route that takes effect and then throws. It gives a check that the recipe's options do not reach that route. */
function addFailingRoute (app) {
  let charges = 0
  app.post('/charges', async () => { throw new Error(`charge ${++charges} has no receipt`) })
  return async t => {
    await post(app, '/charges', 'other')
    t.equal((await post(app, '/charges', 'other')).json().error, 'idempotency_outcome_unknown', 'another route keeps the defaults')
    t.equal(charges, 1)
  }
}

t.test('JWT callers', async t => {
  const pool = await usePostgres(t, `
    CREATE TABLE wallets (owner text, cents integer);
    INSERT INTO wallets VALUES ('acme', 500), ('globex', 700), ('initech', 0), ('hooli', 500)`)
  const { app } = await load(t, 'jwt.ts', app => app.post('/login', async () => ({ token: 'new' })))
  const bearer = claims => ({ authorization: `Bearer ${app.jwt.sign(claims)}` })
  const buy = (headers, key = 'a', server = app) => post(server, '/purchases', key, { cents: 500 }, headers)

  // The first purchase empties the wallet, so a balance check in a hook would refuse its retry.
  assertReplays(t, await buy(bearer({ sub: 'acme', jti: 1 })), await buy(bearer({ sub: 'acme', jti: 2 })))
  t.same((await buy(bearer({ sub: 'globex' }))).json(), { owner: 'globex', cents: 200 }, 'each caller has a key space')
  t.equal((await buy({})).status, 401, 'a replay needs a token')
  t.equal((await buy(bearer({ name: 'acme' }))).status, 401, 'that names its user')
  t.equal((await send(app, '/login')).status, 200, 'a public route needs neither a user nor a key')

  t.equal((await buy(bearer({ sub: 'initech' }))).status, 402)
  await pool.query("UPDATE wallets SET cents = 500 WHERE owner = 'initech'")
  t.has(await buy(bearer({ sub: 'initech' })), { status: 201, replayed: false }, 'the key works after a top-up')

  function otherApp (options) {
    const other = Fastify().register(fastifyPostgres, { connectionString: process.env.DATABASE_URL })
    t.teardown(() => other.close())
    other.register(idempotencyPlugin, options)
    return other.post('/purchases', async (_request, reply) => reply.code(201).send({ from: 'the other app' }))
  }
  t.has(await buy({}, 'a', otherApp({ scope: () => 'forum:acme' })), { replayed: false }, 'each app has a key space')

  const token = bearer({ sub: 'hooli' })
  assertReplays(t, await buy(token, 'before-scope', otherApp({})), await buy(token, 'before-scope'))
  t.equal((await buy(bearer({ sub: 'hooli', jti: 2 }), 'before-scope')).status, 422)
  const { rows } = await pool.query("SELECT cents FROM wallets WHERE owner = 'hooli'")
  t.same(rows, [{ cents: 500 }], 'a request from before the scope was added does not run again')
})

for (const name of ['drizzle.ts', 'kysely.ts', 'outbox.ts']) {
  t.test(`${name} writes in the answer's transaction`, async t => {
    const pool = await usePostgres(t, `
      CREATE TABLE orders (id serial PRIMARY KEY, cents integer NOT NULL);
      CREATE TABLE outbox (id serial PRIMARY KEY, topic text NOT NULL, payload jsonb NOT NULL)`)
    let checkOtherRoute
    const { app, relay } = await load(t, name, app => { checkOtherRoute = addFailingRoute(app) })
    const first = await post(app, '/orders', 'a', { cents: 500 })
    assertReplays(t, first, await post(app, '/orders', 'a', { cents: 500 }))
    t.same(first.json(), { id: 1, cents: 500 })
    await checkOtherRoute(t)

    await pool.query("ALTER TABLE idempotency_keys ADD CHECK (id <> 'doomed' OR answer IS NULL)")
    t.equal((await post(app, '/orders', 'doomed', { cents: 1 })).json().error, 'idempotency_commit_failed')
    t.equal(await countRows(pool, 'orders'), 1, 'an answer that cannot be stored takes its order with it')
    if (relay === undefined) return

    const second = await post(app, '/orders', 'b', { cents: 700 })
    const published = []
    await t.rejects(relay(async message => {
      if (published.length === 1) throw new Error('the broker is down')
      published.push(message)
    }))
    for (let i = 0; i < 2; i++) await relay(async message => published.push(message))
    t.same(published.map(({ payload }) => payload), [first.json(), second.json()], 'the relay goes on where it failed')
  })
}

t.test('failures replay on one route', async t => {
  await useRedis(t)
  let checkOtherRoute
  const { app } = await load(t, 'failures.ts', app => { checkOtherRoute = addFailingRoute(app) })
  assertReplays(t, await post(app, '/payouts', 'a'), await post(app, '/payouts', 'a'), 500)
  await checkOtherRoute(t)
})

t.test('uploads', async t => {
  await useRedis(t)
  const { app } = await load(t, 'uploads.ts', app => app.register(async streaming => {
    streaming.register(fastifyMultipart)
    streaming.post('/imports', { config: { idempotency: false } }, async request => text((await request.file()).file))
  }))
  function upload ({ lastByte = 0xfe, name = 'receipt.pdf', type = 'application/pdf', note = 'lunch', page = 'two.png' }) {
    const form = new FormData()
    form.set('receipt', new Blob([Buffer.alloc(200_000, 0xff), Uint8Array.of(lastByte)], { type }), name)
    form.set('note', note)
    for (const name of ['one.png', page]) form.append('pages', new Blob(['page']), name)
    return send(app, '/receipts', form, { 'idempotency-key': 'a' })
  }
  const first = await upload({})
  assertReplays(t, first, await upload({}))
  t.has(first.json(), { name: 'receipt.pdf', bytes: 200_001 })
  for (const change of [{ lastByte: 0xfd }, { name: 'b.pdf' }, { type: 'image/png' }, { note: 'tea' }, { page: 'b.png' }]) {
    t.equal((await upload(change)).status, 422, `another ${Object.keys(change)} is another request`)
  }
  t.equal((await post(app, '/receipts', 'b', { receipt: 'text' })).status, 400)

  const form = new FormData()
  form.set('rows', new Blob(['a,b']), 'rows.csv')
  t.equal((await send(app, '/imports', form)).text, 'a,b', 'another route can still stream its upload')
})

t.test('a store of one\'s own passes the contract, and serves the plugin', async t => {
  const lines = t.capture(console, 'log', () => {})
  let checkOtherRoute
  const { app } = await load(t, 'own-store.ts', app => { checkOtherRoute = addFailingRoute(app) })
  t.ok(lines().length > 5)
  assertReplays(t, await post(app, '/orders', 'a'), await post(app, '/orders', 'a'), 200)
  await checkOtherRoute(t)
})
