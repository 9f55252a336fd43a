// A client that is told of a refusal may order again under a new key, so a refused request must never be finished.
import t from 'tap'
import { postgresStore } from '../../lib/index.js'
import { freshStore } from '../integration/stores.js'
import { assertProblem, gate, httpError, serve } from '../plugin/harness.js'
import { pgPool } from '../support/clients.js'
import { startFaultProxy } from '../support/fault-proxy.js'
import { postgresDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { chargeAndFail, pauseResuming, serveResumable } from './harness.js'

/** Resumes until the queue has no entry for the route, which shows that each of its keys has been looked at. */
async function drain (pool, goOn: () => void) {
  goOn()
  await until(async () => (await pool.query('SELECT FROM idempotency_keys_resumes')).rowCount === 0)
}

// On a transactional route Postgres keeps the journal in two tables, and does not give its lines back in order.
for (const transactional of [false, true]) {
  t.test(`transactional: ${transactional}`, async t => {
    const { store, url } = await freshStore(t, 'postgres')
    const pool = pgPool(t, url)
    const endings = new Map<string, string>()
    const { send, state, resumes, app } = await serveResumable(t, store, {
      idempotency: { transactional, leaseMs: 10_000 },
      async handler ({ idempotency: { key, step, release } }) {
        const ending = endings.get(key)
        await step('charge', () => 1)
        if (ending === 'release') release()
        throw ending === 'refuse' ? httpError(403) : new Error('down')
      }
    })
    // A key lists how each of its attempts ends. Attempts after the first skip the step, because it is recorded.
    const stopped = ['refuse', 'release', 'fail-refuse', 'fail-operator', 'refuse-fail-refuse', 'refuse-fail-operator']
    const resumed = ['fail', 'refuse-fail', 'fail-refuse-fail', 'fail-operator-fail']
    const goOn = pauseResuming(store)
    await Promise.all([...stopped, ...resumed].map(async key => {
      for (const ending of key.split('-')) {
        endings.set(key, ending)
        if (ending === 'operator') await app.idempotency.release({ key })
        else t.equal((await send({ key, body: { key } })).status, ending === 'refuse' ? 403 : 500, key)
      }
    }))
    await drain(pool, goOn)
    t.same(resumes.map(({ body }) => body.key).sort(), resumed.toSorted())
    t.same(
      await Promise.all(stopped.map(key => state({ key }))),
      ['released', 'released', 'abandoned', 'released', 'abandoned', 'released']
    )
  })
}

t.test('a refusal counts on an instance that does not have resume yet', async t => {
  const { store, url } = await freshStore(t, 'postgres')
  const goOn = pauseResuming(store)
  const { send, key, resumes } = await serveResumable(t, store)
  const older = await serve(t, { plugin: { store, onAbandoned: 'rerun' }, handler: () => { throw httpError(403) } })
  t.same([(await send()).status, (await older.send({ key })).status], [500, 403])
  await drain(pgPool(t, url), goOn)
  t.same(resumes, [])
})

t.test('a refusal that the store has not taken is not sent, because another instance may finish the request', async t => {
  const { url } = await postgresDatabase(t)
  const proxy = await startFaultProxy(url)
  t.teardown(() => proxy.close())
  const held = gate()
  const other = await serveResumable(t, postgresStore(pgPool(t, url)))
  const cutOff = await serveResumable(t, postgresStore(pgPool(t, proxy.url)), {
    idempotency: { leaseMs: 1000 },
    handler: request => chargeAndFail(request).catch(held.pass).then(() => { throw httpError(403) })
  })
  const answer = cutOff.send()
  await held.reached
  await proxy.refuse()
  await other.completed({ key: cutOff.key })
  await proxy.heal()
  held.open()
  assertProblem(t, await answer, 503, 'idempotency_store_unavailable')
  t.match(await cutOff.send(), { status: 201, replayed: true })
})
