import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify'
import type { Transaction } from '../../lib/index.js'
import { wideJson } from './payloads.js'
import { counters } from './probe.js'
import type { Route, Settings } from './settings.js'

const text = { type: 'string' }
const response = {
  201: {
    type: 'object',
    properties: { paymentId: text, amount: { type: 'number' }, currency: text, recipient: text, status: text, createdAt: text }
  }
}
const body = {
  type: 'object',
  required: ['amount', 'recipient'],
  properties: { amount: { type: 'number', exclusiveMinimum: 0 }, recipient: text, currency: { ...text, default: 'USD' } }
}

function pay (reply: FastifyReply, { amount = 1, currency = 'USD', recipient = 'ACME' } = {}) {
  counters.executions++
  const paymentId = randomUUID()
  reply.code(201).header('location', `/payments/${paymentId}`)
  return { paymentId, amount, currency, recipient, status: 'completed', createdAt: new Date().toISOString() }
}

export function declareRoutes (app: FastifyInstance, protect: (handler: Route['handler']) => Route, settings: Settings): void {
  async function payInDatabase (request: FastifyRequest, reply: FastifyReply) {
    const payment = pay(reply, request.body as object)
    // The textbook recipe puts its transaction where the plugin does.
    const database: Transaction = settings.protection === 'none' ? app.pg.pool : request.idempotency!.tx
    await database.query({
      name: 'pay',
      text: 'INSERT INTO bench_payments (id, amount, currency, recipient) VALUES ($1, $2, $3, $4)',
      values: [payment.paymentId, payment.amount, payment.currency, payment.recipient]
    })
    return payment
  }
  const handler = settings.transactional
    ? payInDatabase
    : async (request: FastifyRequest, reply: FastifyReply) => pay(reply, request.body as object)

  app.post('/payments', { schema: { body, response }, ...protect(handler) })

  app.post('/slow/:ms', {
    schema: { body, response },
    ...protect(async (request, reply) => {
      const payment = await handler(request, reply)
      await sleep(Number((request.params as { ms: string }).ms))
      return payment
    })
  })

  app.post('/any-body', { schema: { response }, ...protect(async (_request, reply) => pay(reply)) })

  const answers: Record<string, string> = {}
  app.post('/answer/:bytes', protect(async (request, reply) => {
    const { bytes } = request.params as { bytes: string }
    counters.executions++
    reply.code(201).type('application/json')
    return (answers[bytes] ??= wideJson(Number(bytes)))
  }))

  app.post('/opted-out', { schema: { body, response }, config: { idempotency: false }, handler })
  app.put('/other-method', { schema: { body, response }, handler })
  app.get('/health', async () => ({ status: 'ok' }))
}
