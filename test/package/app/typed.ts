// Compiled twice in the new app, as .mts and as .cts.
import Fastify from 'fastify'
import idempotency, { type IdempotencyStore, idempotencyPlugin, memoryStore } from 'fastify-idempotency-key'
import { storeContract } from 'fastify-idempotency-key/testing'

const store: IdempotencyStore = memoryStore()
storeContract[0]?.run(store)

const app = Fastify()
app.register(idempotency, { store })
app.register(idempotencyPlugin, { store: 'memory', ttlMs: 1000 })
// @ts-expect-error a duration is a number
app.register(idempotency, { ttlMs: '1h' })

app.post('/payments', { config: { idempotency: { waitMs: 100 } } }, async (request): Promise<string | undefined> => request.idempotency?.operationId)
app.idempotency.inspect({ key: 'order-1' })
