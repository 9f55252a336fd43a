import t from 'tap'
import { countRows } from '../support/clients.js'
import { assertReplayed, insertPayment } from '../support/paying-app.js'
import { rig } from './rig.js'

const KEYS = Array.from({ length: 100 }, (_, i) => `key-${i}`)

for (const kind of ['Postgres', 'transactional'] as const) {
  t.test(`${kind}: a hundred handlers that query a pool of two all finish`, async t => {
    const { shop, sql } = await rig(t, kind, {
      client: { max: 2 },
      timeoutMs: 2000,
      async effect (request) {
        const { pg } = request.server
        await (kind === 'transactional' ? insertPayment(request) : pg.query('INSERT INTO payments (key) VALUES ($1)', [request.idempotency.key]))
        await pg.query('SELECT pg_sleep(0.03)')
      }
    })
    const answers = await Promise.all(KEYS.map(key => shop.pay(key)))
    t.same(answers.filter(({ status }) => status !== 201), [])
    t.equal(await countRows(sql, "payments WHERE key LIKE 'key-%'"), KEYS.length)
    t.same([shop.app.pg.pool.waitingCount, shop.app.pg.pool.totalCount - shop.app.pg.pool.idleCount], [0, 0], 'every connection went back')
  })
}

t.test('with every connection of the pool taken, leases are renewed and answers stored', async t => {
  const leaseMs = 1500
  const { shop, other, sql } = await rig(t, 'Postgres', { client: { max: 2 }, leaseMs, onAbandoned: 'rerun' })
  const taken = await Promise.all([shop.app.pg.connect(), shop.app.pg.connect()])
  t.teardown(() => taken.forEach(client => client.release(true)))

  const paying = await shop.startPaying('a')
  await sql.query('SELECT pg_sleep($1)', [2 * leaseMs / 1000])
  t.equal((await other.pay('a')).status, 409)
  await assertReplayed(t, shop, 'a', await paying.finish())
})
