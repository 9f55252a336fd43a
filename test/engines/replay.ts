import fastifyPostgres from '@fastify/postgres'
import { countRows, pgPool } from '../support/clients.js'
import { assertReplayed, insertPayment, PAYMENTS_TABLE, type PayingApp, payingApp } from '../support/paying-app.js'

export async function assertServes (t, shop: PayingApp) {
  const paying = await shop.startPaying('a')
  t.same([(await shop.pay('a')).status, (await shop.pay('a', 99)).status], [409, 422])
  await assertReplayed(t, shop, 'a', await paying.finish())
}

/** Twenty keys, each sent five times at once to two instances that started together, leave twenty rows. */
export async function assertServesTransactions (t, url: string, client = {}) {
  const sql = pgPool(t, url)
  await sql.query(PAYMENTS_TABLE)
  const connect = app => app.register(fastifyPostgres, { connectionString: url, ...client })
  const shops = await Promise.all([1, 2].map(() => payingApp(t, { connect, transactional: true, effect: insertPayment, timeoutMs: 10_000 })))

  const answers = await Promise.all(Array.from({ length: 100 }, (_, i) => shops[i % 2].pay(`key-${Math.floor(i / 5)}`)))
  t.same(answers.filter(({ status }) => status !== 201), [])
  t.equal(new Set(answers.map(({ body }) => body.payment)).size, 20)
  t.equal(await countRows(sql, 'payments'), 20)

  await (await shops[0].startPaying('failed')).fail()
  t.equal(await countRows(sql, 'payments'), 20, 'a failure rolls back')
}
