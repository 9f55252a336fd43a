import { randomBytes } from 'node:crypto'
import t from 'tap'
import { postgresStore } from '../../lib/index.js'
import { pauseResuming, resumeEvents, serveResumable } from '../resume/harness.js'
import { countRows, pgPool } from '../support/clients.js'
import { postgresDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { startPgBouncer } from './topologies.js'

const KEYS = 100

t.test('behind PgBouncer, a pool of two finishes each encrypted order once, at its first try', async t => {
  const { url } = await postgresDatabase(t)
  const pool = pgPool(t, (await startPgBouncer(t, url)).url, { max: 2 })
  await pool.query('CREATE TABLE orders (key text, charge text)')
  const { outcomes } = resumeEvents(t)
  const store = postgresStore(pool, { transactionWaitMs: 60_000 })
  const goOn = pauseResuming(store)
  const { send } = await serveResumable(t, store, {
    plugin: { encryptionKeys: [randomBytes(32)] },
    idempotency: { transactional: true, leaseMs: 10_000 },
    async resume (_request, { key, step, tx }) {
      await tx.query('INSERT INTO orders VALUES ($1, $2)', [key, await step('charge', () => 'second charge')])
      return { statusCode: 201, body: await step('receipt', () => key) }
    }
  })
  await Promise.all(Array.from({ length: KEYS }, (_, i) => send({ key: `order-${i}` })))
  goOn()
  await until(async () => await countRows(pool, 'idempotency_keys_resumes') === 0, 60_000)
  const { rows } = await pool.query('SELECT charge, count(*)::int AS orders, count(DISTINCT key)::int AS keys FROM orders GROUP BY 1')
  t.same(rows, [{ charge: 'first charge', orders: KEYS, keys: KEYS }])
  t.equal(outcomes().filter(outcome => outcome === 'started').length, KEYS)
  t.match(await send({ key: 'order-7' }), { status: 201, text: 'order-7', replayed: true })
})
