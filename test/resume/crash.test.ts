import { fork } from 'node:child_process'
import { once } from 'node:events'
import t from 'tap'
import { startProvider } from '../integration/provider.js'
import { countRows, pgPool } from '../support/clients.js'
import { postgresDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { ORDER, orderingApp } from './ordering-app.js'

t.test('an order whose server is killed is finished once, by one of three instances', async t => {
  const provider = await startProvider()
  t.teardown(provider.close)
  const { url } = await postgresDatabase(t)
  const pool = pgPool(t, url)
  await pool.query('CREATE TABLE orders (id uuid, item text, charge_id text, at timestamptz DEFAULT now())')
  const apps = await Promise.all([1, 2, 3].map(() => orderingApp(t, url, provider.url).ready()))

  // The lock stops the request after its charge is recorded, and before its order commits.
  const blocker = await pool.connect()
  await blocker.query('BEGIN; LOCK orders')
  const child = fork(require.resolve('./ordering-app.ts'), [url, provider.url], { execArgv: ['--import', 'tsx'] })
  const isBlocked = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
  await until(() => countRows(pool, isBlocked), 60_000)
  child.kill('SIGKILL')
  await once(child, 'exit')
  await pool.query(`SELECT pg_terminate_backend(pid, 10000) FROM ${isBlocked}`)
  await blocker.query('ROLLBACK')
  blocker.release()
  t.same([provider.charges.length, await countRows(pool, 'orders')], [1, 0], 'the card is charged, and there is no order')

  const { rows: [{ lapsesAt }] } = await pool.query(`SELECT max(lease_until) AS "lapsesAt"
    FROM (SELECT lease_until FROM idempotency_keys UNION SELECT lease_until FROM idempotency_keys_leases) leases`)
  const { at } = await until(async () => (await pool.query('SELECT at FROM orders')).rows[0], 60_000)
  t.ok(at >= lapsesAt && at - lapsesAt < 5000, `it is finished ${at - lapsesAt} ms after the lease lapsed`)
  const retry = await apps[1].inject(ORDER)
  t.same([retry.statusCode, retry.headers['idempotent-replayed']], [201, 'true'])
  t.same((await pool.query('SELECT id, item, charge_id FROM orders')).rows, [{ id: retry.json().id, item: 'book', charge_id: provider.charges[0].id }])
  t.equal(provider.calls.length, 1, 'the recorded step was skipped')
  await until(async () => await countRows(pool, 'idempotency_keys_resumes') === 0)
})
