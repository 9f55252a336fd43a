export interface Payment {
  paymentId: string
  amount: number
  currency: string
  recipient: string
  status: string
  createdAt: string
}

export interface Refund {
  refundId: string
  paymentId: string
  amount: number
  currency: string
  createdAt: string
}

/** Trusted SQL fragments, never a client's text. */
export interface Table {
  name: string
  /** The column that a list is filtered by. */
  owner: string
  /** The row as the API shows it. Only values that never change, so that an answer can be made again. */
  columns: string
}

const CREATED_AT = 'to_char(created_at AT TIME ZONE \'UTC\', \'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"\') AS "createdAt"'

// `pg` hands over a numeric as a string. As JSON, the same digits arrive as a number.
const AMOUNT = 'to_json(amount) AS amount'

export const paymentsTable: Table = {
  name: 'payments',
  owner: 'account',
  columns: `id AS "paymentId", ${AMOUNT}, currency, recipient, status, ${CREATED_AT}`
}

export const refundsTable: Table = {
  name: 'refunds',
  owner: 'payment_id',
  columns: `id AS "refundId", payment_id AS "paymentId", ${AMOUNT}, (SELECT currency FROM payments WHERE payments.id = payment_id), ${CREATED_AT}`
}
