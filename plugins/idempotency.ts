import fp from 'fastify-plugin'
import { idempotencyPlugin, postgresStore } from '../lib/index.js'
import type { Config } from './config.js'

export default fp<Config>(async (app, config) => {
  const onPostgres = config.IDEMPOTENCY_STORE === 'postgres'
  // The embedded database has one session, which the store has to share.
  const storeOptions = config.DATABASE_URL === undefined ? { connections: 0 } : {}

  await app.register(idempotencyPlugin, {
    store: onPostgres ? postgresStore(app.pg.pool, storeOptions) : 'redis',
    // Running again is safe because every write goes through payments/insert-once.ts.
    transactional: onPostgres,
    onAbandoned: 'rerun',
    scope: request => request.account,
    // Only a success uses up a key. A refused refund is refused again without being stored, and the
    // 422 that insert-once.ts gives after Redis lost a record must not take the first answer's place.
    shouldStore: statusCode => statusCode < 300,
    ttlMs: config.IDEMPOTENCY_TTL_MS,
    leaseMs: config.IDEMPOTENCY_LEASE_MS,
    ...(config.IDEMPOTENCY_WAIT_MS !== undefined && { waitMs: config.IDEMPOTENCY_WAIT_MS })
  })
}, { name: 'idempotency', dependencies: ['auth', 'database'] })
