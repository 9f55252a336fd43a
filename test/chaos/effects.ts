import pg from 'pg'
import type { Provider } from '../integration/provider.js'
import type { Effect } from './history.js'
import { readLedgerFile } from './ledger.js'

/** Everything that took effect, read from where it did and not through the service. */
export async function readEffects (databaseUrl: string, provider: Provider, ledgerFile: string): Promise<Effect[]> {
  const database = new pg.Client(databaseUrl)
  await database.connect()
  try {
    const payments = await database.query("SELECT 'payment' AS kind, id, account, amount::float8, recipient AS key FROM payments")
    const refunds = await database.query(`
      SELECT 'refund' AS kind, refunds.id, account, refunds.amount::float8, payment_id AS "paymentId"
      FROM refunds JOIN payments ON payments.id = payment_id`)
    const ledger = await database.query('SELECT effect, transaction FROM ledger')
    const entries = ledger.rows.map(({ effect, transaction }) => ({ ...effect, transaction }))
    const charges = provider.charges.map(({ id, path, reference }) => ({ id, step: path.slice(1), ...JSON.parse(reference) }))
    return [...payments.rows, ...refunds.rows, ...charges, ...entries, ...readLedgerFile(ledgerFile)]
  } finally {
    await database.end()
  }
}
