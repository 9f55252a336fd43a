import type { FastifyRequest } from 'fastify'
import fp from 'fastify-plugin'
import { DatabaseError } from 'pg'
import type { Config } from '../config.js'
import { query, type Queryable } from '../database/query.js'
import { Problem } from '../problems.js'
import { insertInTransaction, tiedInsert, type InsertOnce } from './insert-once.js'
import { readPage, type Page, type PageRequest } from './pages.js'
import { paymentsTable, refundsTable, type Payment, type Refund } from './tables.js'

declare module 'fastify' {
  interface FastifyInstance {
    payments: Payments
  }
}

export const UUID = /^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$/

class Payments {
  constructor (private readonly db: Queryable, private readonly insertOnce: InsertOnce) {}

  create (request: FastifyRequest, { amount, currency, recipient }: Pick<Payment, 'amount' | 'currency' | 'recipient'>): Promise<Payment> {
    return this.insertOnce(request, paymentsTable, { account: request.account, amount, currency, recipient })
  }

  /** Another account's payment is as absent as one that never was. */
  async get (account: string, id: string): Promise<Payment> {
    const [payment] = UUID.test(id)
      ? await query<Payment>(this.db, `SELECT ${paymentsTable.columns} FROM payments WHERE id = $1 AND account = $2`, [id, account])
      : []
    if (payment === undefined) throw new Problem(404, 'payment_not_found', 'This account has no payment with that id.')
    return payment
  }

  list (account: string, page: PageRequest): Promise<Page<Payment>> {
    return readPage(this.db, paymentsTable, account, page)
  }

  async refund (request: FastifyRequest, payment: Payment, amount: number): Promise<Refund> {
    try {
      return await this.insertOnce(request, refundsTable, { payment_id: payment.paymentId, amount })
    } catch (error) {
      if (!(error instanceof DatabaseError && error.constraint === 'payments_refunds_within_amount')) throw error
      throw new Problem(422, 'refund_exceeds_payment', `"amount" would take this payment's refunds over its ${payment.amount} ${payment.currency}.`)
    }
  }

  listRefunds (payment: Payment, page: PageRequest): Promise<Page<Refund>> {
    return readPage(this.db, refundsTable, payment.paymentId, page)
  }
}

export default fp<Config>(async (app, config) => {
  const insertOnce = config.IDEMPOTENCY_STORE === 'postgres' ? insertInTransaction : tiedInsert(app, config)
  app.decorate('payments', new Payments(app.pg.pool, insertOnce))
}, { name: 'payments', dependencies: ['database', 'idempotency'] })
