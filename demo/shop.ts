// The server of the demo's last scene. An order takes two steps, and `resume` finishes it if its server dies.
import Fastify from 'fastify'
import pg from 'pg'
import { type IdempotencyContext, idempotencyPlugin, postgresStore } from '../lib/index.js'
import { openEmbedded } from '../plugins/database/embedded.js'

interface Order {
  item: string
  amount: number
}

const { DATA_DIR, PARTNERS_URL, CRASH_AFTER_CHARGE } = process.env

async function callPartner (path: string, order: Order, key: string): Promise<string> {
  const response = await fetch(`${PARTNERS_URL}${path}`, {
    method: 'POST',
    headers: { 'content-type': 'application/json', 'idempotency-key': key },
    body: JSON.stringify(order)
  })
  if (!response.ok) throw new Error(`${path} answered ${response.status}`)
  return response.text()
}

/** The handler and `resume` both call this. A step that has been recorded returns its result and is not called again. */
async function placeOrder (order: Order, { step }: IdempotencyContext): Promise<object> {
  const charge = await step('charge', ({ key }) => callPartner('/charges', order, key))
  if (CRASH_AFTER_CHARGE) process.kill(process.pid, 'SIGKILL')
  const shipment = await step('ship', ({ key }) => callPartner('/shipments', order, key))
  return { item: order.item, charge, shipment }
}

async function main (): Promise<void> {
  // The embedded database has one session, which the store has to share. With a server, leave `connections` out.
  const { poolConfig } = await openEmbedded(DATA_DIR!)
  const store = postgresStore(new pg.Pool(poolConfig), { connections: 0 })

  const app = Fastify({ logger: true, pluginTimeout: 60_000 })
  await app.register(idempotencyPlugin, { store, leaseMs: 2000 })

  app.post<{ Body: Order }>('/orders', {
    config: {
      idempotency: {
        resume: async ({ body }, context) => ({ statusCode: 201, body: await placeOrder(body, context) })
      }
    }
  }, async (request, reply) => reply.code(201).send(await placeOrder(request.body, request.idempotency!)))

  await app.listen({ host: '127.0.0.1', port: 0 })
}

main().catch((error: unknown) => {
  console.error(error)
  process.exit(1)
})
