import fp from 'fastify-plugin'
import { idempotencyPlugin, postgresStore, redisStore, type IdempotencyOptions } from '../lib/index.js'
import { ConfigError, databaseVariable, type Config } from './config.js'

/** Sets what all routes share. Whether a route is transactional, and may run again, is set on the route. */
export default fp<Config>(async (app, config) => {
  const onPostgres = config.IDEMPOTENCY_STORE === 'postgres'
  // The embedded database has one session, which the store has to share.
  const storeOptions = config.DATABASE_URL === undefined ? { connections: 0 } : {}

  const options: IdempotencyOptions = {
    // Redis need not be durable here, because redis-operations.ts finds the payment of any key that it loses.
    // The index lets `/metrics` count unresolved keys without reading the finished ones.
    store: onPostgres
      ? postgresStore(app.pg.pool, { ...storeOptions, indexUnfinished: true })
      : redisStore(app.redis, { durability: 'unchecked', indexUnfinished: true }),
    scope: request => request.account,
    ttlMs: config.IDEMPOTENCY_TTL_MS,
    // No key here waits for an operator, so one with no answer need not be kept longer than the others.
    unresolvedTtlMs: config.IDEMPOTENCY_TTL_MS,
    leaseMs: config.IDEMPOTENCY_LEASE_MS,
    encryptionKeys: config.IDEMPOTENCY_ENCRYPTION_KEYS,
    ...(config.IDEMPOTENCY_WAIT_MS !== undefined && { waitMs: config.IDEMPOTENCY_WAIT_MS })
  }

  try {
    await app.register(idempotencyPlugin, options)
  } catch (error) {
    const { code, message } = error as NodeJS.ErrnoException
    if (code !== 'FST_IDEMPOTENCY_UNUSABLE_STORE') throw error
    throw new ConfigError(`Cannot keep idempotency keys at ${onPostgres ? databaseVariable(config) : 'REDIS_URL'}: ${message}`)
  }
}, { name: 'idempotency', dependencies: ['auth', 'database'] })
