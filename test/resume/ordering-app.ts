// A transactional route that charges and then writes an order. Run as a program, it sends itself one request.
import Fastify from 'fastify'
import { idempotencyPlugin } from '../../lib/index.js'
import { callProvider } from '../integration/provider.js'
import { storeAt } from '../integration/stores.js'

export const ORDER = { method: 'POST', url: '/orders', headers: { 'idempotency-key': 'book' }, payload: { item: 'book' } } as const

export function orderingApp (t, databaseUrl: string, providerUrl: string) {
  async function placeOrder ({ item }, { step, tx, operationId }) {
    const charge = await step('charge', context => callProvider(providerUrl, operationId, context))
    tx.defer('INSERT INTO orders (id, item, charge_id) VALUES ($1, $2, $3)', [operationId, item, charge.id])
    return { id: operationId }
  }
  const resume = async ({ body }, context) => ({ statusCode: 201, body: await placeOrder(body, context) })
  const app = Fastify()
    .register(idempotencyPlugin, { store: storeAt(t, databaseUrl), leaseMs: 2000, timeoutMs: 20_000 })
    .post('/orders', { config: { idempotency: { transactional: true, resume } } }, async (request, reply) =>
      reply.code(201).send(await placeOrder(request.body as any, request.idempotency)))
  t.teardown(() => app.close())
  return app
}

if (require.main === module) {
  process.on('disconnect', () => process.exit(1))
  orderingApp({ teardown () {} }, process.argv[2], process.argv[3]).inject(ORDER)
}
