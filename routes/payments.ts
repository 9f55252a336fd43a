import type { FastifyPluginAsyncTypebox } from '@fastify/type-provider-typebox'
import { checkMoney } from '../plugins/payments/money.js'
import { NewPayment, Page, PageQuery, parseLimit, Payment, PaymentParams, refusals } from './schemas.js'

const tags = ['payments']

const paymentRoutes: FastifyPluginAsyncTypebox = async app => {
  app.post('/payments', {
    schema: { summary: 'Make a payment', tags, body: NewPayment, response: { 201: Payment, ...refusals } },
    // Runs before the key is claimed and the body fingerprinted, so `usd` and `USD` are one request.
    async preHandler ({ body }) {
      body.currency = body.currency!.toUpperCase()
      checkMoney(body.amount, body.currency)
    }
  }, async (request, reply) => {
    const payment = await app.payments.create(request, request.body as Required<typeof request.body>)
    reply.code(201).header('location', `/payments/${payment.paymentId}`)
    return payment
  })

  app.get('/payments', {
    schema: { summary: 'List payments', tags, querystring: PageQuery, response: { 200: Page(Payment), ...refusals } },
    preValidation: parseLimit
  }, request => app.payments.list(request.account, request.query))

  app.get('/payments/:id', {
    schema: { summary: 'Get a payment', tags, params: PaymentParams, response: { 200: Payment, ...refusals } }
  }, request => app.payments.get(request.account, request.params.id))
}

export default paymentRoutes
