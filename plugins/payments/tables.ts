import { query, type Queryable } from '../database/query.js'
import { Problem } from '../problems.js'

export const UUID = /^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$/

export interface Payment {
  paymentId: string
  amount: number
  currency: string
  recipient: string
  reference?: string
  status: string
  createdAt: string
  amountRefunded: number
}

export interface Refund {
  refundId: string
  paymentId: string
  amount: number
  currency: string
  createdAt: string
}

/** These strings go into SQL as they are, so they must never hold a client's text. */
export interface Table<Row> {
  name: string
  /** The select list that gives a row as the API shows it. */
  columns: string
  /** Never set. It tells TypeScript what `columns` selects. */
  row?: Row
}

const CREATED_AT = 'to_char(created_at AT TIME ZONE \'UTC\', \'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"\') AS "createdAt"'

// `pg` returns a numeric as a string. With `to_json`, the same digits arrive as a number.
export const paymentsTable: Table<Payment> = {
  name: 'payments',
  columns: `id AS "paymentId", to_json(amount) AS amount, currency, recipient, reference, status, ${CREATED_AT},
    to_json(refunded) AS "amountRefunded"`
}

export const refundsTable: Table<Refund> = {
  name: 'refunds',
  columns: `id AS "refundId", payment_id AS "paymentId", to_json(amount) AS amount,
    (SELECT currency FROM payments WHERE payments.id = payment_id), ${CREATED_AT}`
}

/** Another account's payment gets the same 404 as an unknown id. */
export async function findPayment (db: Queryable, account: string, id: string): Promise<Payment> {
  const select = `SELECT ${paymentsTable.columns} FROM payments WHERE id = $1 AND account = $2`
  const [payment] = UUID.test(id) ? await query<Payment>(db, select, [id, account]) : []
  if (payment === undefined) throw new Problem(404, 'payment_not_found', 'This account has no payment with that id.')
  return payment
}
