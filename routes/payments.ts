import { randomUUID } from 'node:crypto'
import type { FastifyPluginAsyncTypebox } from '@fastify/type-provider-typebox'
import { Type } from '@sinclair/typebox'
import type { FastifyReply } from 'fastify'
import { now } from '../plugins/payments/clock.js'
import { checkMoney, isWithdrawn } from '../plugins/payments/money.js'
import { readPage } from '../plugins/payments/pages.js'
import { findPayment, paymentsTable, type Payment } from '../plugins/payments/tables.js'
import { invalidRequest } from '../plugins/problems.js'
import * as schemas from './schemas.js'

const { Amount, Currency, Recipient, Reference, refusals } = schemas
const tags = ['payments']

const paymentRoutes: FastifyPluginAsyncTypebox = async app => {
  // This is set only with the Redis store, which has no transactions. With Postgres, leave out the lines that use it.
  const { redisOperations } = app

  app.post('/payments', {
    schema: {
      summary: 'Make a payment',
      tags,
      body: Type.Object(
        { amount: Amount, recipient: Recipient, currency: Type.Optional(Currency), reference: Type.Optional(Reference) },
        { additionalProperties: false }
      ),
      response: { 201: schemas.CreatedPayment, ...refusals }
    },
    config: { idempotency: redisOperations?.routeOptions ?? { transactional: true, shareCommits: true } },
    // This runs before the plugin compares the body with the first request's, so `usd` and `USD` are one request.
    async preHandler ({ body }) {
      body.currency = body.currency!.toUpperCase()
      checkMoney(body.amount, body.currency)
    }
  }, async (request, reply) => {
    const { account, body: { amount, recipient, reference } } = request
    const currency = request.body.currency!

    // A replay never reaches the handler, so this refuses new payments only. `release` leaves the key unused.
    if (isWithdrawn(currency)) {
      const earlier = await redisOperations?.findEarlier(request, paymentsTable)
      if (earlier) return created(reply, earlier)
      request.idempotency!.release()
      throw invalidRequest(`"currency" must be in use, and ${currency} has been withdrawn.`)
    }

    if (redisOperations) {
      const row = { account, amount, currency, recipient, reference }
      return created(reply, await redisOperations.insertOnce(request, paymentsTable, row))
    }

    // The row commits with the answer. The answer needs nothing from the database, so payments can share that commit.
    const [paymentId, status, time] = [randomUUID(), 'succeeded', now()]
    request.idempotency!.tx.defer(
      `INSERT INTO payments (id, account, amount, currency, recipient, reference, status, created_at)
       VALUES ($1, $2, $3, $4, $5, $6, $7, $8)`,
      [paymentId, account, amount, currency, recipient, reference, status, time.stored]
    )
    return created(reply, { paymentId, amount, currency, recipient, reference, status, createdAt: time.shown })
  })

  app.get('/payments', {
    schema: {
      summary: 'List payments, or find them by reference',
      tags,
      querystring: Type.Object(
        { ...schemas.PageQuery.properties, reference: Type.Optional(schemas.ReferenceFilter) },
        { additionalProperties: false }
      ),
      response: { 200: schemas.Page(schemas.Payment), ...refusals }
    },
    preValidation: schemas.prepareQuery
  }, ({ account, query }) => readPage(app.pg.pool, paymentsTable, { account, reference: query.reference }, query))

  app.get('/payments/:id', {
    schema: {
      summary: 'Get a payment',
      tags,
      params: schemas.PaymentParams,
      response: { 200: schemas.Payment, ...refusals }
    }
  }, request => findPayment(app.pg.pool, request.account, request.params.id))
}

function created<Answer extends Pick<Payment, 'paymentId'>> (reply: FastifyReply, payment: Answer): Answer {
  reply.code(201).header('location', `/payments/${payment.paymentId}`)
  return payment
}

export default paymentRoutes
