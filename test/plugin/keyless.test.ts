// Requests with no key, on routes that set `required: false`.
import { subscribe, unsubscribe } from 'node:diagnostics_channel'
import t from 'tap'
import { idempotencyChannel, postgresStore } from '../../lib/index.js'
import { freshStore, STORES } from '../integration/stores.js'
import { countRows, pgPool } from '../support/clients.js'
import { postgresDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { assertProblem, gate, serve, type Setup, slowStore } from './harness.js'

const KEYLESS = { key: null }
const RERUN = { required: false, onAbandoned: 'rerun', timeoutMs: 20_000 }
const down = () => { throw new Error('down') }

function outcomes (t): string[] {
  const seen: string[] = []
  const listener = ({ outcome, key }: any) => { seen.push(`${outcome}:${key}`) }
  subscribe(idempotencyChannel, listener)
  t.teardown(() => unsubscribe(idempotencyChannel, listener))
  return seen
}

async function unresolved (app): Promise<unknown[]> {
  const reports: unknown[] = []
  for await (const report of app.idempotency.listUnresolved()) reports.push(report)
  return reports
}

t.test('a plain route gives no context and does not call the store', async t => {
  const seen = outcomes(t)
  const { send } = await serve(t, {
    plugin: { required: false, store: slowStore({ claim: down }) },
    handler: async request => ({ context: request.idempotency })
  })
  t.strictSame([(await send(KEYLESS)).json, seen], [{ context: null }, ['unprotected:']])
})

for (const kind of STORES) {
  t.test(`a route that reruns, on ${kind}`, async t => {
    const { store } = await freshStore(t, kind)
    const seen = outcomes(t)
    const { app, send } = await serve(t, {
      plugin: { ...RERUN, store, scope: down, fingerprint: down },
      async handler ({ idempotency: { key, operationId, recovered, step }, body }) {
        const stepKeys = [await step('charge', ({ key }) => key), await step('charge', down)]
        return body.fails ? down() : { key, operationId, recovered, stepKeys }
      }
    })
    const [a, b] = (await Promise.all([send(KEYLESS), send(KEYLESS)])).map(({ json }) => json)
    t.strictSame([a.key, a.recovered, a.stepKeys[1]], ['', false, a.stepKeys[0]])
    t.match(a.operationId, /^[\da-f-]{36}$/)
    t.equal(new Set([a.operationId, b.operationId, a.stepKeys[0], b.stepKeys[0]]).size, 4, 'equal requests share no id')

    t.match(await send({ ...KEYLESS, body: { fails: true } }), { status: 500, text: /down/ })
    t.strictSame(await unresolved(app), [], 'a failure leaves no key for an operator')
    t.strictSame(seen, Array(3).fill('unprotected:'))
  })
}

t.test('a store outage is a 503 that does not advise a retry with the same key', async t => {
  const { send, runs } = await serve(t, { plugin: { ...RERUN, store: slowStore({ claim: down }) } })
  const answer = await send(KEYLESS)
  assertProblem(t, answer, 503, 'idempotency_store_unavailable')
  t.match(answer.json.detail, /had no idempotency key/)
  t.equal(runs(), 0)
})

t.test('on Postgres', async t => {
  const pool = pgPool(t, (await postgresDatabase(t)).url)
  await pool.query('CREATE TABLE ledger (id text)')
  const store = postgresStore(pool)
  // This registration keeps the store open for all the others.
  await serve(t, { plugin: { store } })
  const INSERT = 'INSERT INTO ledger VALUES ($1)'

  async function start (t, { plugin, ...setup }: Setup) {
    await pool.query('DELETE FROM ledger; DELETE FROM idempotency_keys')
    return serve(t, { ...setup, plugin: { ...RERUN, store, transactional: true, ...plugin } })
  }
  const rows = () => countRows(pool, 'ledger')
  const secondsLeft = async () => Number((await pool.query('SELECT extract(epoch FROM expires_at - now()) AS s FROM idempotency_keys')).rows[0].s)

  await t.test('tx commits a success and rolls back a failure', async t => {
    const { send } = await start(t, {
      async handler ({ idempotency: { tx, operationId }, body }) {
        await tx.query(INSERT, [operationId])
        tx.defer(body.deferred ?? INSERT, [operationId])
        return body.fails ? down() : { card: 'secret' }
      }
    })
    t.equal((await send({ ...KEYLESS, body: { fails: true } })).status, 500)
    assertProblem(t, await send({ ...KEYLESS, body: { deferred: 'INSERT INTO missing VALUES ($1)' } }), 500, 'idempotency_commit_failed')
    t.strictSame([await rows(), await countRows(pool, 'idempotency_keys')], [0, 0])

    t.equal((await send(KEYLESS)).text, '{"card":"secret"}')
    t.equal(await rows(), 2)
    t.notMatch(String((await pool.query('SELECT answer FROM idempotency_keys')).rows[0].answer), 'secret', 'the answer is not kept')
    t.ok(await secondsLeft() <= 60, 'and the record expires within a minute')
  })

  await t.test('a commit whose confirmation is lost is still answered as a success', async t => {
    const begin = store.begin!.bind(store)
    t.capture(store, 'begin', (...args: Parameters<typeof begin>) => {
      const transaction = begin(...args)
      const commit = transaction.commit.bind(transaction)
      return Object.assign(transaction, { commit: completion => commit(completion).then(down) })
    })
    const seen = outcomes(t)
    const { send } = await start(t, { handler: async ({ idempotency }) => idempotency.tx.defer(INSERT, ['a']) ?? { paid: true } })
    t.strictSame([(await send(KEYLESS)).json, await rows(), seen], [{ paid: true }, 1, ['unprotected:', 'store_error:']])
  })

  await t.test('equal requests all commit, in shared commits too', async t => {
    const { send } = await start(t, { plugin: { shareCommits: true }, handler: async ({ idempotency }) => idempotency.tx.defer(INSERT, ['a']) ?? {} })
    const answers = await Promise.all(Array.from({ length: 8 }, () => send(KEYLESS)))
    t.strictSame([answers.filter(({ status, replayed }) => status === 200 && !replayed).length, await rows()], [8, 8])
  })

  await t.test('record commits with the app\'s own transaction', async t => {
    const { send } = await start(t, {
      plugin: { transactional: false },
      handler: ({ idempotency, body }) => idempotency.step('order', async ({ record }) => {
        const client = await pool.connect()
        await client.query("BEGIN; INSERT INTO ledger VALUES ('order')")
        await record({ ordered: true }, sql => client.query(sql))
        await client.query(body.end).finally(() => client.release())
      })
    })
    t.match(await send({ ...KEYLESS, body: { end: 'ROLLBACK' } }), { status: 500, text: /did not commit/ })
    t.strictSame([(await send({ ...KEYLESS, body: { end: 'COMMIT' } })).json, await rows()], [{ ordered: true }, 1])
  })

  await t.test('a handler that outlasts maxProcessingMs commits nothing, and is never listed', async t => {
    const work = gate()
    const { app, send } = await start(t, {
      plugin: { leaseMs: 200, maxProcessingMs: 1000 },
      handler: ({ idempotency }) => idempotency.tx.query(INSERT, ['a']).then(work.pass).then(() => ({}))
    })
    const answer = send(KEYLESS)
    await until(async () => (await store.listLapsed(null)).ids.length === 1)
    t.strictSame(await unresolved(app), [])
    t.ok(await secondsLeft() < 3)
    work.open()
    t.match((await answer).json.detail, /had no idempotency key/)
    t.equal(await rows(), 0)
  })

  await t.test('the request is not saved for resume', async t => {
    const { send } = await start(t, {
      plugin: { transactional: false },
      route: { config: { idempotency: { resume: down } } },
      handler: ({ idempotency }) => idempotency.step('count', () => countRows(pool, 'idempotency_keys_resumes'))
    })
    t.equal((await send(KEYLESS)).json, 0)
    t.equal((await send()).json, 1, 'as it is with a key')
  })
})
