import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import type { FastifyInstance, FastifyReply } from 'fastify'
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

const INSERT = 'INSERT INTO bench_payments (id, amount, currency, recipient) VALUES ($1, $2, $3, $4)'

type Payment = ReturnType<typeof pay>

const valuesOf = ({ paymentId, amount, currency, recipient }: Payment) => [paymentId, amount, currency, recipient]
const insertOf = (payment: Payment) => ({ name: 'pay', text: INSERT, values: valuesOf(payment) })

function handlerFor (app: FastifyInstance, { protection, transactional, write = 'query', step }: Settings): Route['handler'] {
  if (step) return (request, reply) => request.idempotency!.step('pay', async () => pay(reply, request.body as object))
  if (!transactional) return async (request, reply) => pay(reply, request.body as object)

  if (write === 'query') {
    return async (request, reply) => {
      const payment = pay(reply, request.body as object)
      // The textbook recipe puts its transaction where the plugin does.
      const database: Pick<Transaction, 'query'> = protection === 'none' ? app.pg.pool : request.idempotency!.tx
      await database.query(insertOf(payment))
      return payment
    }
  }
  if (write === 'record') {
    return (request, reply) => request.idempotency!.step('pay', ({ record }) => app.pg.transact(async client => {
      const payment = pay(reply, request.body as object)
      await client.query(insertOf(payment))
      return record(payment, sql => client.query(sql))
    }))
  }
  return async (request, reply) => {
    const payment = pay(reply, request.body as object)
    request.idempotency!.tx.defer(INSERT, valuesOf(payment))
    return payment
  }
}

export function declareRoutes (app: FastifyInstance, protect: (handler: Route['handler']) => Route, settings: Settings): void {
  const handler = handlerFor(app, settings)

  app.post('/payments', { schema: { body, response }, ...protect(handler) })

  app.post('/slow/:ms', {
    schema: { body, response },
    ...protect(async (request, reply) => {
      const payment = await handler.call(app, request, reply)
      await sleep(Number((request.params as { ms: string }).ms))
      return payment
    })
  })

  app.post('/any-body', { schema: { response }, ...protect(async (_request, reply) => pay(reply)) })

  const texts: Record<string, string> = {}
  const textOf = (bytes: string): string => (texts[bytes] ??= wideJson(Number(bytes)))

  app.post('/steps/:count/:bytes', {
    schema: { body, response },
    ...protect(async (request, reply) => {
      const { count, bytes } = request.params as { count: string, bytes: string }
      counters.inSteps++
      try {
        for (let i = 0; i < Number(count); i++) {
          await request.idempotency!.step(`part ${i}`, ({ record }) => settings.write === 'record'
            ? app.pg.transact(client => record(textOf(bytes), sql => client.query(sql)))
            : textOf(bytes))
        }
      } finally {
        counters.inSteps--
      }
      return handler.call(app, request, reply)
    })
  })

  app.post('/answer/:bytes', protect(async (request, reply) => {
    const { bytes } = request.params as { bytes: string }
    counters.executions++
    reply.code(201).type('application/json')
    return textOf(bytes)
  }))

  app.post('/opted-out', { schema: { body, response }, config: { idempotency: false }, handler })
  app.put('/other-method', { schema: { body, response }, handler })
  app.get('/health', async () => ({ status: 'ok' }))
}
