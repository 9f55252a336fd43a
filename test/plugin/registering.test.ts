import { setTimeout as sleep } from 'node:timers/promises'
import fastifyPostgres from '@fastify/postgres'
import fastifyRedis from '@fastify/redis'
import Fastify from 'fastify'
import t from 'tap'
import { Client } from 'undici'
import { idempotencyPlugin } from '../../lib/index.js'
import { postgresDatabase, redisDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { assertProblem, assertReplay, gate, httpError, listen, pay, serve, slowStore } from './harness.js'

async function startupError (build: (app: any) => unknown) {
  const app = Fastify()
  try {
    await build(app)
    await app.ready()
    return null
  } catch (error) {
    return error
  } finally {
    await app.close()
  }
}

const invalidOption = (message: RegExp) => ({ code: 'FST_IDEMPOTENCY_INVALID_OPTION', message })

function counter () {
  let runs = 0
  return async () => ({ run: ++runs })
}

const BAD_ROUTE_OPTIONS = {
  required: ['false', null],
  ttlMs: [0, '1000', 1.5, Infinity],
  unresolvedTtlMs: [0, '1000'],
  onFailure: ['free', true],
  previouslyUnscoped: ['yes'],
  leaseMs: [0, 2 ** 31],
  maxProcessingMs: [0, NaN],
  waitMs: [-1],
  scope: ['user'],
  key: ['x-key'],
  fingerprint: [true],
  shouldStore: [[200], async () => true],
  transactional: [1, true],
  onAbandoned: ['retry'],
  maxResponseBytes: [-1, 2 ** 40],
  replayHeader: ['', 'Two Words'],
  errorResponse: [{}, async () => ({})],
  ttl: [1000]
}

t.test('a bad option stops start-up, and is named', async t => {
  const pluginOnly = { store: ['mysql', {}, null], methods: ['POST', ['SEND']], timeoutMs: [0] }
  for (const [name, values] of Object.entries({ ...BAD_ROUTE_OPTIONS, ...pluginOnly })) {
    for (const value of values) {
      const error = await startupError(app => { app.register(idempotencyPlugin, { store: 'memory', [name]: value }) })
      t.match(error, invalidOption(new RegExp(`"${name}"`)), `${name}: ${value}`)
    }
  }
  for (const [name, [value]] of Object.entries({ ...BAD_ROUTE_OPTIONS, transactional: [true], store: ['memory'], methods: [['PUT']], timeoutMs: [1] })) {
    const error = await startupError(app => { app.register(idempotencyPlugin, { store: 'memory' }).post('/pay', { config: { idempotency: { [name]: value } } }, counter()) })
    t.match(error, invalidOption(new RegExp(`"${name}".* POST /pay`)), `${name} on a route`)
  }
  for (const idempotency of ['off', 0, null]) {
    const error = await startupError(app => { app.register(idempotencyPlugin, { store: 'memory' }).post('/pay', { config: { idempotency } }, counter()) })
    t.match(error, invalidOption(/config.idempotency of POST \/pay/), `config.idempotency: ${idempotency}`)
  }
  const error = await startupError(app => app.register(idempotencyPlugin, { store: 'redis://user:secret@127.0.0.1' }))
  t.match(error, invalidOption(/^(?!.*secret).*"store"/), 'a password is not shown')
})

t.test('the store is the one named, else Postgres, else Redis, and never memory by itself', async t => {
  t.match(await startupError(app => app.register(idempotencyPlugin)), invalidOption(/'postgres'.*'redis'.*'memory'/))
  for (const store of ['postgres', 'redis']) {
    t.match(await startupError(app => app.register(idempotencyPlugin, { store })), invalidOption(new RegExp(`@fastify/${store}`)))
  }

  const [postgres, redis] = await Promise.all([postgresDatabase(t), redisDatabase(t)])
  const cases = [[true, undefined, 'postgres'], [false, undefined, 'redis'], [true, 'redis', 'redis'], [true, 'memory', 'neither']] as const
  for (const [hasPostgres, store, expected] of cases) {
    const app = Fastify()
    app.register(fastifyRedis, { url: redis.url })
    if (hasPostgres) app.register(fastifyPostgres, { connectionString: postgres.url })
    app.register(idempotencyPlugin, { store })
    app.post('/', counter())
    const { send, key } = await listen(t, app)
    const first = await send()
    assertReplay(t, await send(), first)
    const inPostgres = hasPostgres && (await app.pg.query('SELECT FROM idempotency_keys AS row WHERE strpos(row::text, $1) > 0', [key])).rowCount === 1
    t.equal(inPostgres ? 'postgres' : await app.redis.exists(`idempotency:${key}`) ? 'redis' : 'neither', expected)
  }

  const withPostgres = app => app.register(fastifyPostgres, { connectionString: postgres.url }).register(idempotencyPlugin)
  const TRANSACT = { pg: { transact: true } }
  const error = await startupError(async app => { await withPostgres(app); app.post('/', TRANSACT, counter()) })
  t.match(error, invalidOption(/"transact"/), 'the transact of @fastify/postgres is refused at start-up')

  const app = Fastify()
  await app.register(fastifyPostgres, { connectionString: postgres.url })
  app.register(idempotencyPlugin).post('/', TRANSACT, counter())
  t.match(await (await listen(t, app)).send(), { status: 500, text: /transact/ }, 'or, on a route that was declared early, at its first request')
})

const ORDERS = {
  'an awaited register': async (app, declare) => declare(await app.register(idempotencyPlugin, { store: slowStore() })),
  'a register that is not awaited': (app, declare) => { declare(app.register(idempotencyPlugin, { store: slowStore() })) },
  'a route declared first': (app, declare) => { declare(app); app.register(idempotencyPlugin, { store: slowStore() }) },
  'a child that loaded first': async (app, declare) => {
    await app.register(async child => declare(child))
    app.register(idempotencyPlugin, { store: slowStore() })
  }
}

const isAllowed = request => request.headers['x-password'] === 'open'
const throwing = async request => { if (!isAllowed(request)) throw httpError(401) }
const AUTHENTICATIONS = {
  onRequest: app => app.post('/', { onRequest: throwing }, counter()),
  preValidation: app => app.post('/', { preValidation: throwing }, counter()),
  preHandler: app => app.post('/', { preHandler: [async () => {}, throwing] }, counter()),
  'a hook that is added later': app => app.post('/', counter()).register(async () => {}).after(() => { app.addHook('preHandler', throwing) }),
  'a hook that onRoute appends': app => app.addHook('onRoute', route => { route.preHandler = [throwing] }).post('/', counter()),
  'a hook that sends without returning': app => app.post('/', {
    preHandler: async (request, reply) => { if (!isAllowed(request)) reply.code(401).send({}) },
    onSend: () => new Promise(resolve => setImmediate(resolve))
  }, counter()),
  'the same hook, whose refusal is slow to serialize': app => app.post('/', {
    preHandler: async (request, reply) => { if (!isAllowed(request)) reply.code(401).send({}) },
    preSerialization: async (_request, reply) => { if (reply.statusCode === 401) await new Promise(resolve => setTimeout(resolve, 20)) }
  }, counter())
}

for (const [order, register] of Object.entries(ORDERS)) {
  t.test(`with ${order}, a replay comes after authentication`, async t => {
    for (const [name, declare] of Object.entries(AUTHENTICATIONS)) {
      const app = Fastify()
      await register(app, scope => { declare(scope ?? app) })
      const { send } = await listen(t, app)
      const allowed = { headers: { 'x-password': 'open' } }
      const answers = [await send(), await send(allowed), await send(), await send(allowed)]
      t.match(answers, [{ status: 401 }, { text: '{"run":1}', replayed: false }, { status: 401, replayed: false }, { text: '{"run":1}', replayed: true }], name)
    }
  })
}

t.test('a hook that calls callNotFound without returning gets no replay', async t => {
  const { send } = await serve(t, {
    plugin: { store: 'memory' },
    after: app => app.setNotFoundHandler((_, reply) => { setImmediate(() => reply.sent || reply.code(404).send({})) }),
    route: { preHandler: async (request, reply) => { if (!isAllowed(request)) reply.callNotFound() } }
  })
  t.equal((await send({ headers: { 'x-password': 'open' } })).status, 201)
  t.match(await send(), { status: 404, replayed: false })
})

t.test('which routes are protected', async t => {
  const METHODS = ['GET', 'POST', 'PUT', 'PATCH', 'DELETE']
  async function protectedOn (plugin, idempotency) {
    const { send } = await serve(t, { plugin, route: { method: METHODS, config: { idempotency } } })
    const answers = await Promise.all(METHODS.map(method => send({ method, key: null, body: null })))
    return METHODS.filter((_, index) => answers[index].status === 400)
  }
  t.strictSame(await protectedOn({}, undefined), ['POST', 'PATCH'])
  t.strictSame(await protectedOn({ methods: ['put', 'DELETE'] }, undefined), ['PUT', 'DELETE'])
  t.strictSame(await protectedOn({ methods: [] }, undefined), [])
  t.strictSame(await protectedOn({}, false), [])
  t.strictSame(await protectedOn({}, {}), METHODS)
  t.strictSame(await protectedOn({ methods: [] }, true), METHODS)
})

t.test('404s and unprotected routes never reach the store', async t => {
  let claims = 0
  const shared = [async () => {}]
  const inspect = async (request, reply) => ({ context: request.idempotency, isPatched: Object.hasOwn(reply, 'send') })
  const { send } = await serve(t, {
    plugin: { store: slowStore({ claim: () => claims++ }) },
    route: { preHandler: shared },
    after: app => app.get('/read', { preHandler: shared }, inspect).post('/free', { preHandler: shared, config: { idempotency: false } }, inspect)
  })
  for (const key of [null, 'key', 'key', '"invalid']) {
    t.strictSame((await send({ key, method: 'GET', path: '/read', body: null })).json, { context: null, isPatched: false })
    t.strictSame((await send({ key, path: '/free' })).json, { context: null, isPatched: false })
    t.equal((await send({ key, path: '/nowhere' })).status, 404)
  }
  t.strictSame([claims, shared.length], [0, 1], 'and a hook array that routes share is not changed')
})

t.test('prefixes, siblings and nested registrations', async t => {
  const app = Fastify()
  const shared = slowStore()
  const scope = (options, nested?) => async child => {
    child.register(idempotencyPlugin, options)
    child.post('/', counter())
    if (nested) child.register(nested, { prefix: '/inner' })
  }
  app.register(scope({ store: shared, replayHeader: 'X-A' }, scope({ store: slowStore(), replayHeader: 'X-Inner' })), { prefix: '/a' })
  app.register(scope({ store: shared, replayHeader: 'X-B' }, async child => { child.post('/', counter()) }), { prefix: '/b' })
  app.post('/outside', counter())
  const { send } = await listen(t, app)

  for (const [path, marker] of [['/a', 'x-a'], ['/a/', 'x-a'], ['/a/inner', 'x-inner'], ['/b', 'x-b'], ['/b/inner', 'x-b']]) {
    const [first, retry] = [await send({ path, key: path }), await send({ path, key: path })]
    t.strictSame([retry.text, Object.keys(retry.headers).filter(name => name.startsWith('x-'))], [first.text, [marker]], path)
  }
  t.equal((await send({ path: '/b', key: '/a' })).status, 422, 'a shared store is one key space')
  t.equal((await send({ path: '/a/inner', key: '/a' })).status, 200, 'another store is another')
  t.strictSame([(await send({ path: '/outside' })).json, (await send({ path: '/outside' })).json], [{ run: 1 }, { run: 2 }])
})

t.test('routes with constraints, wildcards and patterns are all found', async t => {
  const { send } = await serve(t, {
    after: app => app.post('/', { constraints: { version: '2.0.0' } }, counter()).post('/files/*', counter()).post('/n/:id(^\\d+)/:part?', counter())
  })
  for (const sending of [{}, { headers: { 'accept-version': '2.x' } }, { path: '/files/a/b' }, { path: '/n/1' }, { path: '/n/1/a' }]) {
    assertProblem(t, await send({ ...sending, key: null }), 400, 'idempotency_key_missing')
  }
})

t.test('start-up fails if even one route cannot be found', async t => {
  const unsupported = (message: RegExp) => ({ code: 'FST_IDEMPOTENCY_UNSUPPORTED_FASTIFY', message })
  /** As a Fastify would whose router no longer shows us the route `/missed`. */
  function missOne (app, edit = (tree: string) => tree) {
    const print = app.printRoutes.bind(app)
    app.printRoutes = ({ method, buildPrettyMeta }) => edit(print(Object.defineProperty({ method, includeMeta: true }, 'buildPrettyMeta', {
      get: () => route => route.path === '/missed' ? {} : buildPrettyMeta(route), set () {}
    })))
    return app
  }
  const declare = app => { app.post('/found', counter()).post('/missed', counter()) }

  t.match(await startupError(app => declare(missOne(app).register(idempotencyPlugin, { store: 'memory' }))), unsupported(/every POST route/), 'it is printed')
  t.match(await startupError(async app => {
    await missOne(app, tree => tree.replace('missed (POST)', '')).register(idempotencyPlugin, { store: 'memory' })
    declare(app)
  }), unsupported(/POST \/missed/), 'onRoute saw it')
})

t.test('fastify.idempotency.store is the store in use', async t => {
  const store = slowStore()
  t.equal((await serve(t, { plugin: { store } })).app.idempotency.store, store)
})

t.test('closing waits for a handler whose client has gone before any onClose hook runs, and then starts no other', async t => {
  const [work, authentication] = [gate(), gate()]
  const events = []
  const { app, hangUp, runs } = await serve(t, {
    after: app => app.register(async child => { child.addHook('onClose', async () => { events.push('pool ended') }) }),
    route: {
      preHandler: async ({ body }) => { if (body.slow) await authentication.pass() },
      onSend: async (_, reply) => { events.push(reply.statusCode) }
    },
    handler: () => work.pass().then(() => events.push('written'))
  })
  await hangUp(work.reached)
  await hangUp(authentication.reached, { key: 'slow', body: { slow: true } })
  const closed = app.close()
  await until(() => !app.server.listening)
  await sleep(50)
  work.open()
  await closed
  authentication.open()
  await until(() => events.length === 4)
  t.strictSame([events, runs()], [['written', 200, 'pool ended', 503], 1])
})

t.test('inject is protected as a socket is', async t => {
  const { app } = await serve(t)
  const pay = (headers = {}) => app.inject({ method: 'POST', url: '/', body: {}, headers: { 'idempotency-key': 'a', ...headers } })
  t.strictSame([(await pay()).body, (await pay()).body], ['{"run":1}', '{"run":1}'])
  t.strictSame([(await pay({ 'idempotency-key': ['a', 'b'] })).statusCode, (await pay({ authorization: 'other' })).statusCode], [400, 422])
})

t.test('required: false, set on a route over the plugin\'s value', async t => {
  const { send } = await serve(t, {
    plugin: { required: true, replayHeader: 'X-Again' },
    route: { config: { idempotency: { required: false, replayHeader: undefined } } },
    handler: async (request, _, run) => ({ run, key: request.idempotency?.key ?? null })
  })
  t.strictSame([(await send({ key: null })).json, (await send({ key: null })).json], [{ run: 1, key: null }, { run: 2, key: null }])
  await send({ key: '"a"' })
  t.match(await send({ key: 'a' }), { text: '{"run":3,"key":"a"}', replayed: false, headers: { 'x-again': 'true' } })
  assertProblem(t, await send({ key: '' }), 400, 'idempotency_key_missing')
})

t.test('key reads the validated request, and the header is ignored', async t => {
  const { send } = await serve(t, { plugin: { key: async request => request.body.id } })
  const first = await send({ key: null, body: { id: 'évènement, "1"' } })
  assertReplay(t, await send({ key: '"invalid', body: { id: 'évènement, "1"' } }), first)
  t.equal((await send({ body: { id: 0 } })).status, 201)
  for (const id of [undefined, null, ' ']) assertProblem(t, await send({ body: { id } }), 400, 'idempotency_key_missing')
  for (const id of [{}, 2 ** 53, 'a\0']) assertProblem(t, await send({ body: { id } }), 400, 'idempotency_key_invalid')
})

t.test('shouldStore', async t => {
  const cases = {
    'replays failures': [() => true, true],
    'releases the key': [() => false, false],
    'that throws stores the answer': [() => { throw new Error('bug') }, true],
    'that returns nothing stores the answer': [() => {}, true]
  }
  for (const [name, [shouldStore, replayed]] of Object.entries(cases)) {
    for (const [status, handler] of [[201, pay], [500, () => Promise.reject(new Error('down'))]] as const) {
      const { send } = await serve(t, { plugin: { shouldStore, onFailure: 'release' }, handler })
      await send()
      t.match(await send(), { status, replayed }, `${name}: ${status}`)
    }
  }
})

t.test('with attachValidation, the handler\'s refusal leaves the key unused', async t => {
  const { send } = await serve(t, {
    route: { attachValidation: true, schema: { body: { type: 'object', required: ['amount'] } } },
    handler: async (request, reply) => reply.code(request.validationError ? 400 : 201).send({})
  })
  t.strictSame([(await send({ body: {} })).status, (await send()).status], [400, 201])
})

t.test('refusals survive an error handler, a response schema and a serializer', async t => {
  const narrow = { type: 'object', properties: { message: { type: 'string' } } }
  const { send } = await serve(t, {
    before: app => app.setErrorHandler(async (_error, _, reply) => reply.code(418).send({})).addHook('preSerialization', async () => ({})),
    route: { schema: { response: { '4xx': narrow, default: narrow } } }
  })
  assertProblem(t, await send({ key: null }), 400, 'idempotency_key_missing')
  await send()
  assertProblem(t, await send({ body: {} }), 422, 'idempotency_key_reused')
})

t.test('errorResponse replaces the body of a refusal, and cannot break it', async t => {
  const { send } = await serve(t, { plugin: { errorResponse: (problem, request) => ({ error: { code: problem.error, url: request.url } }) } })
  t.match(await send({ key: null }), { status: 400, text: '{"error":{"code":"idempotency_key_missing","url":"/"}}', headers: { 'content-type': /^application\/json/ } })
  for (const errorResponse of [() => { throw new Error('bug') }, () => {}, () => 1n, () => Promise.reject(new Error('bug'))]) {
    const { send } = await serve(t, { plugin: { errorResponse } })
    assertProblem(t, await send({ key: null }), 400, 'idempotency_key_missing')
  }
})

t.test('a body from errorResponse that is still a problem is sent as one', async t => {
  const bodies = [
    [problem => ({ ...problem, requestId: 1 }), 'application/problem+json'],
    [({ title, status }) => ({ title, status }), 'application/problem+json'],
    [({ status }) => ({ status }), 'application/json'],
    [({ title }) => ({ title }), 'application/json'],
    [() => null, 'application/json']
  ]
  for (const [errorResponse, type] of bodies) {
    const { send } = await serve(t, { plugin: { errorResponse } })
    t.equal((await send({ key: null })).headers['content-type'], `${type}; charset=utf-8`, String(errorResponse))
  }
})

t.test('header names where the key is read, and does not count towards the caller', async t => {
  const { send, runs } = await serve(t, { plugin: { header: 'X-Order-Key' } })
  const keyed = (value, headers = {}) => send({ key: null, headers: { 'x-ORDER-key': value, ...headers } })
  const first = await keyed('a')
  assertReplay(t, await keyed('"a"', { 'idempotency-key': 'ignored' }), first)
  assertProblem(t, await keyed('a', { 'x-tenant': 'other' }), 422, 'idempotency_key_reused')
  assertProblem(t, await keyed(['a', 'b']), 400, 'idempotency_key_invalid')
  t.match((await send()).json, { error: 'idempotency_key_missing', detail: /^Send the X-Order-Key header/ })
  t.equal(runs(), 1)
  await t.rejects(serve(t, { plugin: { header: 'Order Key' } }), { message: /"header" in the plugin options must be a header name/ })
})

t.test('one route\'s key header still tells callers apart on another route of the same connection', async t => {
  const { port } = await serve(t, { after: app => app.post('/renamed', { config: { idempotency: { header: 'X-Name' } } }, async () => ({})) })
  const connection = new Client(`http://127.0.0.1:${port}`)
  t.teardown(() => connection.close())
  async function statusOf (path, name) {
    const { statusCode, body } = await connection.request({ method: 'POST', path, headers: { 'idempotency-key': 'k', 'x-name': name } })
    await body.dump()
    return statusCode
  }
  t.strictSame([await statusOf('/renamed', 'a'), await statusOf('/', 'a'), await statusOf('/', 'b')], [200, 201, 422])
})

t.test('Fastify\'s own register options are accepted, and do not narrow what is protected', async t => {
  const { send } = await serve(t, { plugin: { prefix: '/v1', logLevel: 'warn', logSerializers: { user: String } } })
  const first = await send()
  assertReplay(t, await send(), first)
  await t.rejects(serve(t, { route: { config: { idempotency: { prefix: '/v1' } } } }), { message: /unknown option "prefix"/ })
})

t.test('the lease is renewed for as long as the handler runs', async t => {
  const work = gate()
  let renewals = 0
  const store = slowStore({ renew: () => renewals++ })
  const { send } = await serve(t, { plugin: { store, leaseMs: 30 }, handler: request => work.pass().then(() => ({ aborted: request.idempotency.signal.aborted })) })
  const first = send()
  await until(() => renewals > 9)
  t.equal((await send()).status, 409)
  work.open()
  t.strictSame((await first).json, { aborted: false })
})

t.test('a success is delivered when the store then fails, and saved later', async t => {
  let isDown = true
  const { send, sendUntilSettled, runs } = await serve(t, { plugin: { store: slowStore({ complete: () => { if (isDown) throw new Error('down') } }) } })
  const first = await send()
  t.strictSame([first.status, (await send()).status], [201, 409])
  isDown = false
  assertReplay(t, await sendUntilSettled(), first)
  t.equal(runs(), 1)
})

t.test('tx is refused on a route that is not transactional', async t => {
  const { send } = await serve(t, { handler: request => request.idempotency.tx.query('SELECT 1') })
  t.match(await send(), { status: 500, text: /config.idempotency.transactional/ })
})
