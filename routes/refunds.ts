import type { FastifyPluginAsyncTypebox } from '@fastify/type-provider-typebox'
import { checkMoney } from '../plugins/payments/money.js'
import type { Payment } from '../plugins/payments/tables.js'
import { NewRefund, Page, PageQuery, parseLimit, PaymentParams, Refund, refusal, refusals } from './schemas.js'

const tags = ['refunds']

const refundRoutes: FastifyPluginAsyncTypebox = async app => {
  app.decorateRequest('payment', null)

  app.post('/payments/:id/refunds', {
    schema: {
      summary: 'Refund a payment, in part or in full',
      tags,
      params: PaymentParams,
      body: NewRefund,
      response: { 201: Refund, 422: refusal('`refund_exceeds_payment`: too little of the payment is left.'), ...refusals }
    },
    // Runs before the key is claimed: whether the amount is valid depends on the payment's currency.
    async preHandler (request) {
      const payment = await app.payments.get(request.account, request.params.id)
      checkMoney(request.body.amount, payment.currency)
      request.setDecorator('payment', payment)
      // The path is fingerprinted, and a UUID in either letter case is one payment.
      request.raw.url = request.url.replace(request.params.id, payment.paymentId)
    }
  }, async (request, reply) => {
    const refund = await app.payments.refund(request, request.getDecorator<Payment>('payment'), request.body.amount)
    reply.code(201)
    return refund
  })

  app.get('/payments/:id/refunds', {
    schema: { summary: 'List a payment\'s refunds', tags, params: PaymentParams, querystring: PageQuery, response: { 200: Page(Refund), ...refusals } },
    preValidation: parseLimit
  }, async request => app.payments.listRefunds(await app.payments.get(request.account, request.params.id), request.query))
}

export default refundRoutes
