import { randomBytes } from 'node:crypto'
import { join } from 'node:path'
import type * as Library from '../../lib/index.js'
import { WAIT_MS, type Protection } from './settings.js'

export const protection: Protection = async (app, { build, store, redisUrl, transactional, write, waits, ttlMs, encrypts }) => {
  const { idempotencyPlugin, memoryStore }: typeof Library = require(join(build!, 'lib'))

  if (store === 'redis' || store === 'cluster') {
    const { fastifyRedis } = await import('@fastify/redis')
    const { Cluster } = await import('ioredis')
    await app.register(fastifyRedis, store === 'redis' ? { url: redisUrl } : { client: new Cluster([redisUrl!]) })
  }
  await app.register(idempotencyPlugin, {
    // The default capacity would be full, and refusing, within seconds.
    ...(store === 'memory' && { store: memoryStore({ maxRecords: 10_000_000, maxBytes: 2 ** 32 }) }),
    ...(encrypts && { encryptionKeys: [randomBytes(32)] }),
    ...(waits && { waitMs: WAIT_MS }),
    ...(ttlMs && { ttlMs })
  })
  if (!transactional) return handler => ({ handler })
  const idempotency = write === 'record'
    ? { onAbandoned: 'rerun' as const }
    : { transactional, ...(write === 'share' && { shareCommits: true }) }
  return handler => ({ handler, config: { idempotency } })
}
