import { subscribe, unsubscribe } from 'node:diagnostics_channel'
import Fastify from 'fastify'
import t from 'tap'
import { idempotencyChannel, IdempotencyError, idempotencyPlugin, postgresStore } from '../../lib/index.js'
import { freshStore, STORES } from '../integration/stores.js'
import { gate, listen, slowStore } from '../plugin/harness.js'
import { countRows, pgPool } from '../support/clients.js'
import { postgresDatabase } from '../support/servers.js'

const JOB = { name: 'order.created', key: 'order-1', scope: null }

async function appWith (t, options) {
  const app = Fastify()
  t.teardown(() => app.close())
  await app.register(idempotencyPlugin, options)
  return app
}

function mustNotRun (): never {
  throw new Error('The function ran.')
}

for (const kind of STORES) {
  t.test(kind, async t => {
    const app = await appWith(t, { store: (await freshStore(t, kind)).store, timeoutMs: 20_000 })
    const { run } = app.idempotency

    t.test('every call gets the same JSON value', async t => {
      const values = [[{ at: new Date(0), text: "'\0é😀" }, { at: '1970-01-01T00:00:00.000Z', text: "'\0é😀" }], [0, 0], [false, false], ['', ''], [null, null], [undefined, undefined]]
      for (const [key, [given, value]] of values.entries()) {
        t.strictSame(await run({ ...JOB, key }, async () => given), { value, replayed: false })
        t.strictSame(await run({ ...JOB, key: String(key) }, mustNotRun), { value, replayed: true })
      }
    })

    t.test('the payload is compared by its content', async t => {
      await run({ ...JOB, key: 'payload', payload: { a: 1, b: [2] } }, () => 'first')
      t.equal((await run({ ...JOB, key: 'payload', payload: { b: [2], a: 1 } }, mustNotRun)).value, 'first')
      for (const payload of [{ a: 2, b: [2] }, undefined, null]) {
        await t.rejects(run({ ...JOB, key: 'payload', payload }, mustNotRun), { code: 'idempotency_key_reused', statusCode: 422 })
      }
    })

    t.test('duplicates wait or are refused, and the function runs once', async t => {
      const held = gate()
      const first = run({ ...JOB, key: 'race' }, () => held.pass().then(() => 'once'))
      await held.reached
      await t.rejects(run({ ...JOB, key: 'race' }, mustNotRun), { code: 'idempotency_key_in_progress', statusCode: 409 })
      const waiting = Array.from({ length: 20 }, () => run({ ...JOB, key: 'race', waitMs: 20_000 }, mustNotRun))
      held.open()
      t.strictSame(await Promise.all([first, ...waiting]), [false, ...waiting.map(() => true)].map(replayed => ({ value: 'once', replayed })))
    })

    t.test('an error is rethrown and keeps the key, and an operator can settle it by name', async t => {
      const job = { ...JOB, key: 'failed', scope: 7 }
      const error = Object.assign(new Error('declined'), { statusCode: 402, expose: true })
      const thrown = await run(job, async ({ step }) => {
        await step('charge', () => ({ id: 'ch_1' }))
        throw error
      }).catch(error => error)
      t.equal(thrown, error)
      await t.rejects(run(job, mustNotRun), { code: 'idempotency_outcome_unknown' })

      const reference = { name: job.name, key: job.key, scope: '7' }
      t.match(await app.idempotency.inspect(reference), { state: 'abandoned', method: 'run', route: 'order.created', stepResults: { charge: { id: 'ch_1' } } })
      t.equal(await app.idempotency.inspect({ key: job.key, scope: '7' }), null)
      t.same(await app.idempotency.settle(reference, { statusCode: 200, body: { order: 1 } }), { changed: true })
      t.strictSame(await run(job, mustNotRun), { value: { order: 1 }, replayed: true })
    })

    t.test('a rerun skips recorded steps and keeps its ids', async t => {
      const seen = []
      const work = async ({ step, recovered, operationId }) => {
        seen.push({ recovered, operationId, charge: await step('charge', ({ key }) => `${key} ${seen.length}`) })
        if (!recovered) throw new Error('down')
      }
      const job = { ...JOB, key: 'rerun', onAbandoned: 'rerun' } as const
      await t.rejects(run(job, work), /down/)
      await run(job, work)
      t.strictSame(seen, [seen[0], { ...seen[0], recovered: true }])
    })

    t.test("release() and onFailure: 'release' free the key", async t => {
      t.strictSame(await run({ ...JOB, key: 'freed' }, ({ release }) => [release()].length), { value: 1, replayed: false })
      await t.rejects(run({ ...JOB, key: 'freed', onFailure: 'release' }, () => { throw new Error('down') }), /down/)
      t.strictSame(await run({ ...JOB, key: 'freed' }, () => 3), { value: 3, replayed: false })
    })
  })
}

t.test('each name and scope has its own keys, which no request reaches', async t => {
  const app = await appWith(t, { store: 'memory', scope: request => request.headers['x-scope'] })
  app.post('/', async () => 'http')
  const { send } = await listen(t, app)
  const spaces = [['a', null], ['b', null], ['a', 'null'], ['a', 'b'], ['a","b', null]]
  for (const [name, scope] of spaces) t.equal((await app.idempotency.run({ name, scope, key: 'k' }, () => 'run')).replayed, false)
  for (const scope of ['a', '["a",null]', '["a","b"]']) t.equal((await send({ key: 'k', headers: { 'x-scope': scope } })).text, 'http')
})

t.test('bad input is refused with its cause before anything runs', async t => {
  const { run } = (await appWith(t, { store: 'memory' })).idempotency
  const circular: any = {}
  circular.self = circular
  const cases: Array<[object, object]> = [
    [{ name: '' }, { message: /"name" must be text/ }],
    [{ name: '\ud800' }, { message: /"name" must be text/ }],
    [{ scope: undefined }, { message: /"scope" is required/ }],
    [{ scope: '' }, { message: /"scope" must name the caller/ }],
    [{ scope: { id: 1 } }, { message: /"scope" must name the caller/ }],
    [{ key: undefined }, { code: 'idempotency_key_missing' }],
    [{ key: ' ' }, { code: 'idempotency_key_missing' }],
    [{ key: 'k'.repeat(256) }, { code: 'idempotency_key_invalid' }],
    [{ payload: NaN }, { code: 'idempotency_request_invalid' }],
    [{ payload: circular }, { message: /circular reference/ }],
    [{ ttl: 5 }, { message: /unknown option "ttl"/ }],
    [{ shouldStore: () => true }, { message: /unknown option "shouldStore"/ }],
    [{ transactional: true }, { message: /needs the Postgres store/ }]
  ]
  for (const [options, error] of cases) await t.rejects(run({ ...JOB, ...options }, mustNotRun), error)
  await t.rejects(run(JOB, undefined), /takes a function/)
  await t.rejects(run(undefined, mustNotRun), /an object with "name"/)
  t.equal((await run(JOB, () => 1)).replayed, false)
})

t.test('each call gets its own options, whatever the last call of its name passed', async t => {
  const app = await appWith(t, { store: 'memory' })
  const options: any = { ...JOB }
  const changes = [[{}, true], [{ onFailure: 'release' }, false], [{ onFailure: 'keep' }, true], [{ onFailure: 'release' }, false]] as const
  for (const [key, [change, isKept]] of [...changes, [{ onFailure: undefined }, true] as const].entries()) {
    await t.rejects(app.idempotency.run(Object.assign(options, change, { key }), mustNotRun), /The function ran/)
    t.equal(await app.idempotency.inspect({ name: JOB.name, key }) !== null, isKept)
  }

  await app.idempotency.run({ ...JOB, ttlMs: 1000 }, () => 1)
  for (const wrong of [{ ttl: 1000 }, { ttl: 1000 }, { ttlMs: '1000' }, { ttlMs: 1000, waitMs: -1 }]) {
    await t.rejects(app.idempotency.run({ ...JOB, ...wrong } as any, mustNotRun), { code: 'FST_IDEMPOTENCY_INVALID_OPTION' })
  }
})

t.test('a refusal can be told from the function\'s own error, and its log line names the work', async t => {
  const lines = []
  const app = Fastify({ logger: { stream: { write: line => lines.push(JSON.parse(line)) } } })
  t.teardown(() => app.close())
  await app.register(idempotencyPlugin, { store: 'memory' })
  const errorOf = () => app.idempotency.run(JOB, ({ tx }) => tx.query('SELECT 1')).catch(error => error)

  const own = await errorOf()
  t.match(own.message, /tx needs "transactional".*pass it to run/)
  t.same([own instanceof IdempotencyError, await errorOf() instanceof IdempotencyError], [false, true])
  t.match(lines, ['failed', 'abandoned'].map(outcome => ({ run: JOB.name, idempotency: { outcome, key: JOB.key } })))
})

t.test('a value that cannot be kept is never computed again', async t => {
  const { run } = (await appWith(t, { store: 'memory', maxResponseBytes: 10 })).idempotency
  t.equal((await run({ ...JOB, key: 'large' }, () => 'x'.repeat(20))).value, 'x'.repeat(20))
  await t.rejects(run({ ...JOB, key: 'bigint' }, () => 1n), /ran, but its value cannot be stored as JSON/)
  for (const key of ['large', 'bigint']) await t.rejects(run({ ...JOB, key }, mustNotRun), { code: 'idempotency_response_not_stored' })
})

t.test('nothing runs while the store is down, or after closing, which waits for running work', async t => {
  let isDown = true
  const app = await appWith(t, { store: slowStore({ claim: () => isDown && Promise.reject(new Error('down')) }) })
  await t.rejects(app.idempotency.run(JOB, mustNotRun), { code: 'idempotency_store_unavailable', statusCode: 503 })
  isDown = false
  const held = gate()
  const order = []
  const running = app.idempotency.run(JOB, held.pass).then(() => order.push('ran'))
  await held.reached
  const closing = app.close().then(() => order.push('closed'))
  setTimeout(held.open, 100)
  await Promise.all([running, closing])
  t.same(order, ['ran', 'closed'])
  await t.rejects(app.idempotency.run({ ...JOB, key: 'late' }, mustNotRun), { code: 'idempotency_store_unavailable' })
})

t.test("a refusal inside a protected handler is not stored as that handler's answer", async t => {
  const app = await appWith(t, { store: 'memory' })
  app.post('/', () => app.idempotency.run({ ...JOB, payload: 2 }, mustNotRun))
  const { send, key } = await listen(t, app)
  await app.idempotency.run({ ...JOB, payload: 1 }, () => 1)
  t.equal((await send()).status, 422)
  t.equal((await app.idempotency.inspect({ key })).state, 'abandoned')
})

t.test('events name the work', async t => {
  const events = []
  const listener = ({ outcome, method, route, key }: any) => events.push([outcome, method, route, key].join(' '))
  subscribe(idempotencyChannel, listener)
  t.teardown(() => unsubscribe(idempotencyChannel, listener))
  const { run } = (await appWith(t, { store: 'memory' })).idempotency
  for (const payload of [1, 1, 2]) await run({ ...JOB, payload }, () => 1).catch(() => {})
  t.same(events, ['executed', 'replayed', 'mismatch'].map(outcome => `${outcome} run order.created order-1`))
})

t.test('writes commit with the value, or not at all', async t => {
  const pool = pgPool(t, (await postgresDatabase(t)).url)
  await pool.query('CREATE TABLE orders (id text, amount int CHECK (amount > 0))')
  const { run } = (await appWith(t, { store: postgresStore(pool), timeoutMs: 20_000 })).idempotency
  const INSERT = 'INSERT INTO orders VALUES ($1, $2)'
  const rows = (id: string) => countRows(pool, 'orders WHERE id = $1', [id])

  for (const [key, write] of [['query', 'query'], ['defer', 'defer'], ['shared', 'defer']]) {
    const job = { ...JOB, key, transactional: true, shareCommits: key === 'shared' }
    await t.rejects(run(job, async ({ tx }) => {
      await tx[write](INSERT, [key, 1])
      throw new Error('down')
    }), /down/)
    await t.rejects(run(job, async ({ tx }) => { await Promise.resolve(tx[write](INSERT, [key, 0])).catch(() => {}) }), { code: 'idempotency_commit_failed' })
    t.equal(await rows(key), 0)
    const results = await Promise.all(Array.from({ length: 10 }, (_, i) => run(job, async ({ tx }) => {
      await tx[write](INSERT, [key, 1])
      return i
    })))
    t.same([await rows(key), new Set(results.map(({ value }) => value)).size], [1, 1], key)
  }

  const job = { ...JOB, key: 'record', onAbandoned: 'rerun' } as const
  const work = async ({ step, recovered }) => {
    await step('order', ({ record }) => record(1, sql => pool.query(`INSERT INTO orders VALUES ('record', 1); ${sql}`)))
    if (!recovered) throw new Error('down')
  }
  await t.rejects(run(job, work), /down/)
  await run(job, work)
  t.equal(await rows('record'), 1)
})
