// The payments service's other routes, on rows that are written straight into its tables.
import { servicePostgres, serviceRedis } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { payment, type Workload } from '../harness/client.js'
import { type Case, compare } from '../harness/compare.js'
import { figure } from '../harness/report.js'
import type { Server } from '../harness/server.js'

/** Returns the ids, newest first. */
async function addPayments ({ stores }: Server, count: number): Promise<string[]> {
  const { rows } = await stores.postgres!.client.query(`
    INSERT INTO payments (account, amount, currency, recipient, created_at)
    SELECT 'acme', 1e9, 'USD', 'ACME', now() - n * interval '1 second' FROM generate_series(1, $1) n RETURNING id`, [count])
  await stores.postgres!.client.query('ANALYZE payments')
  return rows.map(row => row.id)
}

const get = (path: Workload['path']): Workload => ({ ...payment, method: 'GET', path, body: '' })

function refundsOf (count: number): Case {
  return {
    title: `Refunds of ${count === 1 ? 'one payment' : `${figure(count)} payments`}`,
    kind: 'first',
    async workload (server) {
      const path = (await addPayments(server, count)).map(id => `/payments/${id}/refunds`)
      return { ...payment, path, body: '{"amount":1.25}' }
    }
  }
}

export const refunds: Suite = bench => compare(bench, [servicePostgres, serviceRedis], [refundsOf(1000), refundsOf(1)])

const reading = (title: string, workload: Case['workload']): Case => ({ title, kind: 'unprotected', workload })

export const listings: Suite = bench => compare(bench, [servicePostgres], [
  reading('One payment of 1,000', async server => get((await addPayments(server, 1000)).map(id => `/payments/${id}`))),
  reading('A list of 5 payments', async server => {
    await addPayments(server, 5)
    return get('/payments')
  }),
  reading('The first 20 of 100,000 payments', async server => {
    await addPayments(server, 100_000)
    return get('/payments')
  }),
  reading('Pages of 100, deep in 100,000 payments', async server => {
    const cursors = (await addPayments(server, 100_000)).slice(90_000, 91_000)
    return get(cursors.map(cursor => `/payments?limit=100&cursor=${cursor}`))
  }),
  reading("The first 20 of a payment's 1,000 refunds", async server => {
    const [id] = await addPayments(server, 1)
    const { client } = server.stores.postgres!
    await client.query('INSERT INTO refunds (payment_id, amount) SELECT $1, 1 FROM generate_series(1, 1000)', [id])
    await client.query('ANALYZE refunds')
    return get(`/payments/${id}/refunds`)
  })
])
