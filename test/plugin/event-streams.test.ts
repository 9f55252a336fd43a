import { once } from 'node:events'
import { type IncomingMessage, request } from 'node:http'
import { PassThrough, Readable } from 'node:stream'
import { text } from 'node:stream/consumers'
import compress from '@fastify/compress'
import t from 'tap'
import { postgresStore } from '../../lib/index.js'
import { pgPool } from '../support/clients.js'
import { postgresDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { assertProblem, gate, serve, type Setup, slowStore } from './harness.js'

const TYPE = 'text/event-stream'
const [ONE, TWO] = ['data: 1\n\n', 'data: é\n\n']

const FORMS = {
  'a Node stream': (source, reply) => reply.type(TYPE).send(source),
  'a stream that is sent and not returned': (source, reply) => { reply.type('Text/Event-Stream; charset=utf-8').send(source) },
  'a web stream': (source, reply) => reply.type(TYPE).send(Readable.toWeb(source)),
  'a Response': source => new Response(Readable.toWeb(source) as ReadableStream, { headers: { 'content-type': TYPE } })
}

/** The first run answers with `source`, which already holds one event. `open` resolves once the client has that event. */
async function serveEvents (t, setup: Setup = {}, form: (source, reply) => unknown = FORMS['a Node stream']) {
  const source = new PassThrough()
  source.write(ONE)
  const served = await serve(t, { handler: async (_, reply, run) => run === 1 ? form(source, reply) : { run }, ...setup })

  async function open () {
    const closed = new Promise(resolve => served.app.server.once('connection', socket => socket.once('close', resolve)))
    const headers = { 'idempotency-key': served.key, 'content-type': 'application/json', 'accept-encoding': 'gzip' }
    const sent = request({ host: '127.0.0.1', port: served.port, method: 'POST', headers, agent: false }).end('{"amount":10}')
    const [response] = await once(sent, 'response') as [IncomingMessage]
    await once(response.on('error', () => {}), 'readable')
    return { first: String(response.read()), rest: () => text(response), leave: () => sent.destroy() && closed }
  }
  return { ...served, source, open }
}

for (const [name, form] of Object.entries(FORMS)) {
  t.test(`${name} is sent as it comes, and then replayed`, async t => {
    const { source, open, send, runs } = await serveEvents(t, { before: app => app.register(compress) }, form)
    const { first, rest } = await open()
    t.equal(first, ONE)
    assertProblem(t, await send(), 409, 'idempotency_key_in_progress')
    source.end(TWO)
    t.equal(await rest(), TWO)
    t.match(await send(), { status: 200, text: ONE + TWO, replayed: true, headers: { 'content-type': /^text\/event-stream/i } })
    t.equal(runs(), 1)
  })

  t.test(`${name} is read to its end after the client has left`, async t => {
    const { source, open, sendUntilSettled } = await serveEvents(t, {}, form)
    await (await open()).leave()
    source.end(TWO)
    t.has(await sendUntilSettled(), { text: ONE + TWO, replayed: true })
  })

  t.test(`${name} that breaks cuts the connection, and is not replayed`, async t => {
    const { source, open, send } = await serveEvents(t, {}, form)
    const { rest } = await open()
    source.destroy(new Error('broken'))
    await t.rejects(rest(), { code: 'ECONNRESET' })
    assertProblem(t, await send(), 410, 'idempotency_response_not_stored')
  })
}

t.test('a stream that breaks before its first event gets an error answer', async t => {
  const { send } = await serve(t, { handler: async (_, reply) => reply.type(TYPE).send(new PassThrough().destroy(new Error('broken'))) })
  t.match(await send(), { status: 500, text: /broken/ })
  assertProblem(t, await send(), 410, 'idempotency_response_not_stored')
})

t.test('the client sees the end only once the answer is stored, and a waiting duplicate gets all of it', async t => {
  const saving = gate()
  const { source, open, send } = await serveEvents(t, { plugin: { store: slowStore({ complete: saving.pass }), waitMs: 20_000 } })
  const order: string[] = []
  const rest = (await open()).rest().then(() => order.push('ended'))
  const duplicate = send()
  source.end(TWO)
  await saving.reached
  await send({ key: null })
  order.push('stored')
  saving.open()
  await rest
  t.strictSame(order, ['stored', 'ended'])
  t.has(await duplicate, { text: ONE + TWO, replayed: true })
})

for (const [limit, plugin] of Object.entries({ maxResponseBytes: { maxResponseBytes: ONE.length - 1 }, maxProcessingMs: { maxProcessingMs: 100 } })) {
  t.test(`a stream that passes ${limit} goes on, and retries get 410`, async t => {
    const { source, open, sendUntilSettled } = await serveEvents(t, { plugin })
    const { first, rest } = await open()
    assertProblem(t, await sendUntilSettled(), 410, 'idempotency_response_not_stored')
    source.end(TWO)
    t.equal(first + await rest(), ONE + TWO)
  })

  t.test(`an endless stream is closed once it has passed ${limit} and its client has left`, async t => {
    const { source, open, sendUntilSettled } = await serveEvents(t, { plugin })
    await (await open()).leave()
    await until(() => source.destroyed)
    assertProblem(t, await sendUntilSettled(), 410, 'idempotency_response_not_stored')
  })
}

t.test('a stream of exactly maxResponseBytes is stored', async t => {
  const { source, send } = await serveEvents(t, { plugin: { maxResponseBytes: ONE.length } })
  source.end()
  t.has([await send(), await send()], [{ text: ONE }, { text: ONE, replayed: true }])
})

t.test('an endless stream is closed if a later hook fails', async t => {
  const { source, send } = await serveEvents(t, {
    plugin: { maxResponseBytes: 1 },
    route: { onSend: async (_, reply) => { if (reply.statusCode === 200) throw new Error('down') } }
  })
  t.equal((await send()).status, 500)
  t.ok(await until(() => source.destroyed))
})

t.test('a stream whose key has gone to another attempt does not end as if it were the answer', async t => {
  const store = slowStore()
  const { source, open, send, key } = await serveEvents(t, { plugin: { store } })
  const { rest } = await open()
  const { token } = await store.read(key) as { token: string }
  await store.release({ id: key, token })
  t.equal((await send()).text, '{"run":2}')
  source.end(TWO)
  await t.rejects(rest(), { code: 'ECONNRESET' })
  t.has(await send(), { text: '{"run":2}', replayed: true })
})

t.test('a step may run between two events', async t => {
  async function * events ({ step }) {
    yield ONE
    yield await step('charge', () => TWO)
  }
  const { send } = await serve(t, { handler: async (request, reply) => reply.type(TYPE).send(Readable.from(events(request.idempotency))) })
  t.has([await send(), await send()], [{ text: ONE + TWO }, { text: ONE + TWO, replayed: true }])
})

t.test('a transactional route holds the events until it has committed', async t => {
  const pool = pgPool(t, (await postgresDatabase(t)).url)
  async function * events ({ tx }) {
    yield ONE
    await tx.query('SELECT 1 / 0').catch(() => {})
  }
  const { send } = await serve(t, {
    plugin: { store: postgresStore(pool), transactional: true, timeoutMs: 20_000 },
    handler: async (request, reply) => reply.type(TYPE).send(Readable.from(events(request.idempotency)))
  })
  assertProblem(t, await send(), 500, 'idempotency_commit_failed')
})
