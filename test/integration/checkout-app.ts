import Fastify from 'fastify'
import { type IdempotencyOptions, idempotencyPlugin } from '../../lib/index.js'
import { callProvider } from './provider.js'

export const STEPS = ['charge', 'payout']

/** A route that makes two foreign calls, and passes a checkpoint before and after each. */
export function checkoutApp (options: IdempotencyOptions, providerUrl: string, checkpoint: (name: string) => unknown = () => {}) {
  return Fastify().register(idempotencyPlugin, options).post('/checkout', async (request, reply) => {
    const { key: reference, step, recovered } = request.idempotency
    const ids = []
    for (const name of STEPS) {
      await checkpoint(`before ${name}`)
      ids.push((await step(name, context => callProvider(`${providerUrl}/${name}`, reference, context))).id)
      await checkpoint(`after ${name}`)
    }
    return reply.code(201).send({ ids, recovered })
  })
}

export function checkout (app, key: string, amount = 10) {
  return app.inject({ method: 'POST', url: '/checkout', headers: { 'idempotency-key': key }, payload: { amount } })
}
