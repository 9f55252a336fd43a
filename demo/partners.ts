import { EventEmitter, once } from 'node:events'
import Fastify from 'fastify'

const SHIPMENT_LIMIT_MS = 60_000

export interface Partners {
  url: string
  /** How many calls each has had. */
  calls: { charges: number, shipments: number }
  /** Resolves once something has been shipped. */
  shipped (): Promise<void>
  close (): Promise<void>
}

/** The shop's card provider and warehouse. They ignore idempotency keys, so a repeated call would show in `calls`. */
export async function startPartners (): Promise<Partners> {
  const calls = { charges: 0, shipments: 0 }
  const events = new EventEmitter()
  const app = Fastify()
  app.post('/charges', async () => `charge-${++calls.charges}`)
  app.post('/shipments', async () => {
    events.emit('shipment')
    return `shipment-${++calls.shipments}`
  })

  return {
    url: await app.listen({ host: '127.0.0.1', port: 0 }),
    calls,
    async shipped () {
      if (calls.shipments === 0) await once(events, 'shipment', { signal: AbortSignal.timeout(SHIPMENT_LIMIT_MS) })
    },
    close: () => app.close()
  }
}
