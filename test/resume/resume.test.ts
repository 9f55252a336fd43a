import { once } from 'node:events'
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises'
import formbody from '@fastify/formbody'
import multipart from '@fastify/multipart'
import Fastify from 'fastify'
import t from 'tap'
import { MAX_RESUMES } from '../../lib/core/saved-request.js'
import { idempotencyPlugin, memoryStore } from '../../lib/index.js'
import { freshStore, storeAt } from '../integration/stores.js'
import { assertProblem, gate, httpError, listen, slowStore } from '../plugin/harness.js'
import { startFaultProxy } from '../support/fault-proxy.js'
import { postgresDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { chargeAndFail, finishOrder, LEASE_MS, pauseResuming, resumeEvents, serveResumable } from './harness.js'

async function journalOf (store, id: string) {
  return (await store.read(id)).journal as string
}

/** Resolves once the resumer has had a turn: a key that fails after this call began has been finished. */
async function afterAResume ({ send, completed }, sending = {}) {
  await send({ key: 'witness', ...sending })
  await completed({ key: 'witness' })
}

for (const kind of ['memory', 'postgres'] as const) {
  t.test(kind, async t => {
    const { store } = await freshStore(t, kind)

    t.test('a failed request is finished with no retry, and a late retry replays it', async t => {
      const { events, outcomes } = resumeEvents(t)
      let hookCalls = 0
      const { send, resumes, completed, key } = await serveResumable(t, store, {
        url: '/shops/:shop/orders',
        idempotency: { scope: () => 42 },
        route: {
          schema: {
            params: { type: 'object', properties: { shop: { type: 'integer' } } },
            body: { type: 'object', properties: { currency: { default: 'EUR' } } },
            response: { '2xx': { type: 'object', properties: { charge: {}, recovered: {} } } }
          },
          preSerialization: async (_request, _reply, payload) => ({ ...payload, charge: ++hookCalls })
        },
        async handler (request) {
          request.body.amount = 0
          return chargeAndFail(request)
        },
        async resume (request, context) {
          const { body } = await finishOrder(request, context)
          return { statusCode: 201, headers: { Location: '/orders/1', 'set-cookie': 'a=b' }, body: { ...body, recovered: context.recovered, secret: 1 } }
        }
      })
      const sending = { path: '/shops/7/orders?note=%00%F0%9F%98%80', headers: { authorization: 'Bearer s3cret' } }
      t.equal((await send(sending)).status, 500)
      await completed({ key, scope: 42 })

      t.strictSame(resumes, [{ body: { amount: 10, currency: 'EUR' }, params: { shop: 7 }, query: { note: '\0😀' }, scope: '42' }])
      const retry = await send(sending)
      t.match(retry, { status: 201, replayed: true, headers: { location: '/orders/1', 'content-type': 'application/json; charset=utf-8' } })
      t.same([retry.json, retry.headers['set-cookie'], hookCalls], [{ charge: 'first charge', recovered: true }, undefined, 0])
      t.same(outcomes(), ['started', 'finished'])
      t.match(events[1], { key, method: 'POST', route: '/shops/:shop/orders', statusCode: 201 })
    })

    t.test('it never runs if no step began, after a refusal, or after an operator released the key', async t => {
      const served = await serveResumable(t, store, {
        url: '/never',
        async handler ({ idempotency: { key, step, release, recovered } }, reply) {
          if (key === 'no-step') throw new Error('down')
          await step('charge', () => 1)
          if (key === 'refused' || (key === 'refused-later' && recovered)) throw httpError(403)
          if (key === 'released') release()
          return reply.code(500).send({})
        }
      })
      const { send, state, resumes, app } = served
      const keys = ['no-step', 'refused', 'released', 'refused-later', 'by-operator']
      const sendAs = (key: string) => send({ key, path: '/never', body: { key } })
      const goOn = pauseResuming(store)
      await Promise.all(keys.map(async key => {
        await sendAs(key)
        if (key === 'refused-later') await sendAs(key)
        if (key === 'by-operator') await app.idempotency.release({ key })
      }))
      goOn()
      await afterAResume(served, { path: '/never' })
      t.same(await Promise.all(keys.map(key => state({ key }))), ['abandoned', 'released', 'released', 'abandoned', 'released'])
      t.same(resumes.map(({ body }) => body), [{ amount: 10 }])
      await until(async () => (await store.takeResumes({ route: 'POST /never', limit: 9, delayMs: 0 })).length === 0)
    })

    t.test('a retry that begins a step after a refusal makes the key resumable again', async t => {
      let tries = 0
      const { send, completed, resumes } = await serveResumable(t, store, {
        handler: ({ idempotency }) => idempotency.step('charge', () => { throw ++tries === 1 ? httpError(409) : new Error('down') })
      })
      t.same([(await send()).status, (await send()).status], [409, 500])
      await completed()
      t.equal(resumes.length, 1)
    })

    t.test('a retry and a resume never own the key together, and the lease is renewed', async t => {
      const held = gate()
      const { send, completed, resumes } = await serveResumable(t, store, {
        idempotency: { leaseMs: 600 },
        resume: (request, context) => held.pass().then(() => finishOrder(request, context))
      })
      await send()
      await held.reached
      for (const untilMs = performance.now() + 900; performance.now() < untilMs;) {
        const { status } = await send()
        if (status !== 409) t.fail(`A retry got ${status}.`)
      }
      held.open()
      await completed()
      t.same([(await send()).json, resumes.length], [{ charge: 'first charge' }, 1])
    })

    t.test('an instance takes only the keys of its own routes', async t => {
      const versioned = (version: string) => serveResumable(t, store, { url: '/v', route: { constraints: { version } } })
      const old = await versioned('1.0.0')
      const goOn = pauseResuming(store)
      await old.send({ path: '/v', headers: { 'accept-version': '1.0.0' } })
      await old.app.close()
      goOn()

      const others = await Promise.all([versioned('2.0.0'), serveResumable(t, store, { url: '/other' })])
      await others[0].send({ path: '/v', headers: { 'accept-version': '2.0.0' } })
      await others[0].completed()
      t.equal(await others[0].state({ key: old.key }), 'abandoned')
      await (await versioned('1.0.0')).completed({ key: old.key })
      t.same(others.map(({ resumes }) => resumes.length), [1, 0])
    })
  })
}

t.test('failures back off, stop after ten, and hold up no other key', async t => {
  const { outcomes, events, givenUp } = resumeEvents(t)
  const times = []
  const served = await serveResumable(t, memoryStore(), {
    idempotency: { leaseMs: 20 },
    async resume (request, context) {
      if (context.key === 'other') return finishOrder(request, context)
      if (times.push(performance.now()) % 2 === 0) return { statusCode: 503 }
      throw new Error('still down')
    }
  })
  await served.send()
  await until(() => times.length === 8)
  await served.send({ key: 'other' })
  await served.completed({ key: 'other' })
  await givenUp()
  t.equal(times.length, 10)
  t.ok(times[9] - times[8] >= 2 * 2 ** 9, 'the last wait is 512 tenths of the lease')
  t.same(outcomes().filter(outcome => outcome !== 'started').sort(), [...Array(10).fill('failed'), 'finished', 'given_up'])
  t.match(events.find(({ error }) => error).error, { message: 'still down' })
  t.match(await served.app.idempotency.inspect({ key: served.key }), { state: 'abandoned', steps: ['charge'] })
})

t.test('an outage of the store uses up only the try that it interrupts', async t => {
  const { url } = await postgresDatabase(t)
  const proxy = await startFaultProxy(url)
  t.teardown(() => proxy.close())
  const { outcomes } = resumeEvents(t)
  const held = gate()
  let faults = 0
  const { send, completed } = await serveResumable(t, storeAt(t, proxy.url), {
    server: { logger: { stream: { write: line => { if (line.includes('could not look for keys')) faults++ } } } },
    idempotency: { leaseMs: 100 },
    resume: (request, context) => held.pass().then(() => context.step('order', () => 1)).then(() => finishOrder(request, context))
  })
  await send()
  await held.reached
  await proxy.refuse()
  const triesBefore = outcomes().filter(outcome => outcome === 'started').length
  held.open()
  await until(() => faults > MAX_RESUMES)
  t.equal(outcomes().filter(outcome => outcome === 'started').length, triesBefore)
  await proxy.heal()
  await completed()
})

t.test('the saved request has no header, and a route without resume saves nothing', async t => {
  const store = memoryStore()
  const { send, key } = await serveResumable(t, store, {
    prepare: app => app.post('/plain', chargeAndFail)
  })
  pauseResuming(store)
  await send({ body: { note: 'in the body' }, headers: { authorization: 'Bearer s3cret', cookie: 'session=s3cret' } })
  const saved = Buffer.from(JSON.parse((await journalOf(store, key)).split('\n')[0]).request, 'base64').toString()
  t.same([saved.includes('in the body'), saved.includes('s3cret')], [true, false])
  await send({ path: '/plain', key: 'plain' })
  t.equal(await journalOf(store, 'plain'), '{"step":"charge","result":"first charge"}\n')
})

t.test('bytes, dates and big numbers come back as they were', async t => {
  const body = { bytes: Buffer.from([0, 255]), at: new Date(5), cents: 2n ** 70n }
  let got
  const { send, completed } = await serveResumable(t, memoryStore(), {
    route: { preValidation: async request => { request.body = body } },
    resume: request => ({ statusCode: 200, body: (got = request.body).bytes })
  })
  await send()
  await completed()
  t.strictSame(got, body)
  t.match(await send(), { bytes: body.bytes, headers: { 'content-type': 'application/octet-stream' } })
})

t.test('a request that cannot be saved is refused before its handler, and its key stays free', async t => {
  let runs = 0
  const { send, state } = await serveResumable(t, memoryStore(), {
    idempotency: { fingerprint: () => 1 },
    route: { preValidation: async request => { if (request.body.odd) request.body.odd = () => 's3cret' } },
    handler: async () => ++runs
  })
  assertProblem(t, await send({ body: { text: 'x'.repeat(5 << 20) } }), 413, 'idempotency_request_too_large')
  t.match(await send({ body: { odd: true } }), { status: 500, text: /cannot save this request, because it holds a function/ })
  t.same([runs, await state()], [0, undefined])
  // Digits grow the most when they are saved, if one decimal makes V8 keep their array as doubles.
  t.equal((await send({ body: `[1.5,${Array((1 << 19) - 3).fill(1)}]` })).status, 200)
})

t.test('a request that would come back with less in it is refused before its handler', async t => {
  class Money {
    #cents = 1000
    toJSON () { return this.#cents }
  }
  const bodies = { Money: { items: [new Map([['price', new Money()]])] }, URLSearchParams: new URLSearchParams('cents=1000') }
  const { send, state } = await serveResumable(t, memoryStore(), {
    route: { preValidation: async request => { request.body = bodies[request.body.kind] } }
  })
  for (const kind of Object.keys(bodies)) {
    t.match(await send({ key: kind, body: { kind } }), { status: 500, text: `it holds an instance of ${kind}` })
    t.equal(await state({ key: kind }), undefined)
  }
})

t.test('forms and uploads are resumed', async t => {
  const { send, completed, resumes } = await serveResumable(t, memoryStore(), {
    prepare: app => app.register(formbody).register(multipart, { attachFieldsToBody: 'keyValues' })
  })
  const upload = '--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nbytes\r\n--b--\r\n'
  for (const [type, body] of [['application/x-www-form-urlencoded', 'a=1&a=2'], ['multipart/form-data; boundary=b', upload]]) {
    const key = type.slice(0, 4)
    await send({ key, body, headers: { 'content-type': type } })
    await completed({ key })
  }
  t.same(resumes.map(({ body }) => body), [{ a: ['1', '2'] }, { file: new Uint8Array(Buffer.from('bytes')) }])
})

t.test('whatever resume throws is a failure, and does not end the process', async t => {
  const { events } = resumeEvents(t)
  const left = [Object.create(null), Object.freeze(new Error('frozen')), { code: 'card_error' }]
  const { send, completed } = await serveResumable(t, memoryStore(), {
    server: { logger: { stream: { write () {} } } },
    resume: (request, context) => left.length > 0 ? Promise.reject(left.shift()) : finishOrder(request, context)
  })
  await send()
  await completed()
  t.match(events.filter(({ error }) => error).map(({ error }) => error.message), [/{}/, /frozen/, /card_error/])
})

t.test('routes whose constraints are objects each resume their own keys', async t => {
  const app = Fastify().register(idempotencyPlugin, { store: 'memory', leaseMs: 200 })
  app.addConstraintStrategy({
    name: 'tenant',
    deriveConstraint: request => ({ id: request.headers.tenant }),
    storage (handlers = new Map()) {
      return { get: ({ id }) => handlers.get(id), set: ({ id }, handler) => handlers.set(id, handler) }
    }
  })
  for (const id of ['a', 'b']) {
    const resume = () => ({ statusCode: 201, body: id })
    app.post('/', { constraints: { tenant: { id } }, config: { idempotency: { resume } } }, chargeAndFail)
  }
  const { send } = await listen(t, app)
  for (const tenant of ['b', 'a']) {
    await send({ key: tenant, headers: { tenant } })
    await until(async () => (await app.idempotency.inspect({ key: tenant })).state === 'completed')
    t.equal((await send({ key: tenant, headers: { tenant } })).text, tenant)
  }
})

t.test('no step begins if the request cannot be saved, and the key is then not resumed', async t => {
  const store = memoryStore()
  const schedule = store.scheduleResume.bind(store)
  store.scheduleResume = async resume => {
    await schedule(resume)
    if (resume.id !== 'witness') throw new Error('the reply was lost')
  }
  const charged = []
  const served = await serveResumable(t, store, {
    handler: ({ idempotency: { key, step } }) => step('charge', () => charged.push(key)).then(() => { throw new Error('down') })
  })
  const { givenUp } = resumeEvents(t)
  assertProblem(t, await served.send(), 503, 'idempotency_store_unavailable')
  await Promise.all([givenUp(), afterAResume(served)])
  t.same([charged, served.resumes.length], [['witness'], 1])
})

t.test('it stops after ttlMs, and after its own refusal', async t => {
  for (const [setup, expected] of [
    [{ idempotency: { ttlMs: 1 } }, ['given_up']],
    [{ resume: () => ({ statusCode: 409 }) }, ['started', 'failed', 'given_up']],
    [{ resume: (_, { release }) => ({ statusCode: 200, body: release() }) }, ['started', 'failed', 'given_up']]
  ]) {
    await t.test(String(expected), async t => {
      const { outcomes, givenUp } = resumeEvents(t)
      const { send, state } = await serveResumable(t, memoryStore(), setup)
      await send()
      await givenUp()
      t.same([outcomes(), await state()], [expected, 'abandoned'])
    })
  }
})

t.test('a result that is no answer is a failure, and a declined payment is stored', async t => {
  const { events } = resumeEvents(t)
  const results = [undefined, { statusCode: 201, body: {} }, { statusCode: 200, headers: { 'x-a': 'a\nb' } }, { statusCode: 200, body: new ReadableStream() }, { statusCode: 402, body: 'declined' }]
  const { send, completed } = await serveResumable(t, memoryStore(), {
    idempotency: { leaseMs: 50 },
    route: { schema: { response: { 201: { content: { 'application/json': { schema: { type: 'object', required: ['id'] } } } } } } },
    resume: () => results.shift()
  })
  await send()
  await completed()
  t.match(events.filter(({ error }) => error).map(({ error }) => error.message), [/must resolve to/, /"id" is required/, /Invalid character/, /must be text, bytes/])
  t.match(await send(), { status: 402, text: 'declined', replayed: true })
})

t.test('a resume that hangs loses its key, and its late answer is not stored', async t => {
  const held = gate()
  let calls = 0
  const { outcomes } = resumeEvents(t)
  const { send, completed } = await serveResumable(t, memoryStore(), {
    idempotency: { maxProcessingMs: 300 },
    resume: async () => ({ statusCode: 200, body: ++calls === 1 ? await held.pass().then(() => 'late') : 'second' })
  })
  await send()
  await completed()
  held.open()
  await until(() => outcomes().length === 4)
  t.same([(await send()).text, outcomes()], ['second', ['started', 'started', 'finished', 'failed']])
})

t.test('a slow renewal cannot revive the lease of a request that has failed', async t => {
  const store = memoryStore()
  const renew = store.renew.bind(store)
  const [slow, overtaken] = [gate(), gate()]
  let renewals = 0
  store.renew = async lease => {
    if (++renewals === 1) await slow.pass()
    else if (lease.leaseMs > 0) overtaken.open()
    else setImmediate(slow.open)
    return renew(lease)
  }
  pauseResuming(store)
  const { send, state } = await serveResumable(t, store, {
    async handler (request) {
      await overtaken.pass()
      setTimeout(slow.open, 100)
      return chargeAndFail(request)
    }
  })
  await send()
  await slow.pass()
  await nextTurn()
  t.equal(await state(), 'abandoned')
})

t.test('the log names a key whose record cannot be read', async t => {
  const store = memoryStore()
  const goOn = pauseResuming(store)
  const first = await serveResumable(t, store, { plugin: { encryptionKeys: [Buffer.alloc(32)] } })
  await first.send()
  await first.app.close()
  goOn()
  const lines = []
  await serveResumable(t, store, { server: { logger: { level: 'warn', stream: { write: line => lines.push(JSON.parse(line)) } } } })
  t.match(await until(() => lines[0]), {
    msg: 'could not resume this key', key: first.key, route: 'POST /', err: { message: /no encryptionKeys/ }
  })
})

t.test('closing waits for a running resume, and starts no other', async t => {
  const store = memoryStore()
  const held = gate()
  const { send, app, key, resumes } = await serveResumable(t, store, {
    resume: (request, context) => held.pass().then(() => finishOrder(request, context))
  })
  await send()
  await held.reached
  const goOn = pauseResuming(store)
  await send({ key: 'left' })
  const closing = app.close()
  await once(app.server, 'close')
  await nextTurn()
  goOn()
  setTimeout(held.open, 600)
  await closing
  t.same([(await store.read(key)).finished, (await store.read('left')).finished, resumes.length], [true, false, 1])
})

t.test('no resume starts while a closing app waits for its last requests', async t => {
  const store = memoryStore()
  const held = gate()
  const stopping = gate()
  const { send, app, key, resumes } = await serveResumable(t, store, {
    server: { forceCloseConnections: false },
    prepare: app => app.post('/slow', held.pass).addHook('preClose', async () => stopping.open())
  })
  const goOn = pauseResuming(store)
  await send()
  const slow = send({ path: '/slow', key: 'slow' })
  await held.reached
  const closing = app.close()
  await stopping.pass()
  goOn()
  await sleep(3 * LEASE_MS)
  held.open()
  await Promise.all([slow, closing])
  t.same([resumes, (await store.read(key)).finished], [[], false])
})

t.test('a route inside a plugin is resumed, and not before every onReady hook has run', async t => {
  const store = memoryStore()
  const resumeInPlugin = (prepare?) => {
    const app = Fastify().register(idempotencyPlugin, { store, leaseMs: 20 })
    const resume = () => ({ statusCode: 201, body: { isPrepared } })
    app.register(async outer => {
      outer.register(async inner => {
        inner.post('/orders', { config: { idempotency: { resume } } }, chargeAndFail)
        if (prepare !== undefined) inner.addHook('onReady', prepare)
      }, { prefix: '/v1' })
    })
    return app
  }
  let isPrepared = false
  const goOn = pauseResuming(store)
  const first = resumeInPlugin()
  const { send, key } = await listen(t, first)
  await send({ path: '/v1/orders' })
  await first.close()
  goOn()

  // The hook takes ten times as long as a resumer waits between polls.
  const second = await listen(t, resumeInPlugin(() => sleep(200).then(() => { isPrepared = true })))
  await until(async () => (await store.read(key)).finished)
  t.same((await second.send({ path: '/v1/orders', key })).json, { isPrepared: true })
})

t.test('start-up refuses what cannot work', async t => {
  const start = async (plugin, idempotency) => listen(t, Fastify().register(idempotencyPlugin, plugin).post('/', { config: { idempotency } }, chargeAndFail))
  await t.rejects(start({ store: slowStore() }, { resume: finishOrder }), /"resume" on POST \/ needs the Postgres or memory store/)
  await t.rejects(start({ store: 'memory' }, { resume: finishOrder, onAbandoned: 'refuse' }), /cannot go with onAbandoned: 'refuse'/)
  await t.rejects(start({ store: 'memory', resume: finishOrder }, {}), /unknown option "resume" in the plugin options/)
})
