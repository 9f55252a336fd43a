import type { FastifyPluginAsyncTypebox } from '@fastify/type-provider-typebox'
import { Type } from '@sinclair/typebox'
import { DatabaseError } from 'pg'
import { query } from '../plugins/database/query.js'
import { checkMoney } from '../plugins/payments/money.js'
import { readPage } from '../plugins/payments/pages.js'
import { findPayment, refundsTable, type Payment, type Refund } from '../plugins/payments/tables.js'
import { Problem } from '../plugins/problems.js'
import * as schemas from './schemas.js'

const { Amount, PaymentParams, refusal, refusals } = schemas
const tags = ['refunds']

const refundRoutes: FastifyPluginAsyncTypebox = async app => {
  // This is set only with the Redis store, which has no transactions. With Postgres, leave out the lines that use it.
  const { redisOperations } = app
  app.decorateRequest('payment', null)

  app.post('/payments/:id/refunds', {
    schema: {
      summary: 'Refund a payment, in part or in full',
      tags,
      params: PaymentParams,
      body: Type.Object({ amount: Amount }, { additionalProperties: false }),
      response: {
        201: schemas.Refund,
        422: refusal('`refund_exceeds_payment`: too little of the payment is left.'),
        ...refusals
      }
    },
    config: { idempotency: redisOperations?.routeOptions ?? { transactional: true } },
    // This runs before the key is claimed, so an unknown payment or a bad amount leaves the key unused.
    async preHandler (request) {
      const payment = await findPayment(app.pg.pool, request.account, request.params.id)
      checkMoney(request.body.amount, payment.currency)
      request.setDecorator('payment', payment)
      // The plugin compares the path with the first request's, and a UUID in either letter case is the same payment.
      request.raw.url = request.url.replace(request.params.id, payment.paymentId)
    }
  }, async (request, reply) => {
    const payment = request.getDecorator<Payment>('payment')
    const row = { payment_id: payment.paymentId, amount: request.body.amount }
    reply.code(201)
    try {
      if (redisOperations) return await redisOperations.insertOnce(request, refundsTable, row)

      // The row commits with the answer. The answer depends on a constraint, so we cannot defer this INSERT.
      const insert = `INSERT INTO refunds (payment_id, amount) VALUES ($1, $2) RETURNING ${refundsTable.columns}`
      const [refund] = await query<Refund>(request.idempotency!.tx, insert, [row.payment_id, row.amount])
      return refund!
    } catch (error) {
      if (!(error instanceof DatabaseError && error.constraint === 'payments_refunds_within_amount')) throw error
      // The plugin stores this 422 as the key's answer, so a late retry cannot make the refund after all.
      const detail = `"amount" would take this payment's refunds over its ${payment.amount} ${payment.currency}.`
      throw new Problem(422, 'refund_exceeds_payment', detail)
    }
  })

  app.get('/payments/:id/refunds', {
    schema: {
      summary: 'List a payment\'s refunds',
      tags,
      params: PaymentParams,
      querystring: schemas.PageQuery,
      response: { 200: schemas.Page(schemas.Refund), ...refusals }
    },
    preValidation: schemas.prepareQuery
  }, async request => {
    const { paymentId } = await findPayment(app.pg.pool, request.account, request.params.id)
    return readPage(app.pg.pool, refundsTable, { payment_id: paymentId }, request.query)
  })
}

export default refundRoutes
