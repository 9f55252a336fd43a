import { Idempotency } from '@node-idempotency/core'
import { RedisStorageAdapter } from '@node-idempotency/storage-adapter-redis'
import { bodyOf, capture, present, type Answer } from './glue.js'
import { DAY_MS, type Protection } from './settings.js'

export const protection: Protection = async (app, { redisUrl, waits = false }) => {
  const storage = new RedisStorageAdapter({ url: redisUrl })
  await storage.connect()
  const idempotency = new Idempotency(storage, { enforceIdempotency: true, cacheTTLMS: DAY_MS, inProgressStrategy: { wait: waits } })

  return handler => ({
    async handler (request, reply) {
      const call = { method: request.method, path: request.url, headers: request.headers, body: bodyOf(request) }
      const stored = await idempotency.onRequest<Answer, never>(call)
      if (stored) return present(reply, stored.body!)
      const answer = capture(reply, await handler.call(app, request, reply))
      await idempotency.onResponse(call, { body: answer })
      return present(reply, answer)
    }
  })
}
