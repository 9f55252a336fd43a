import type { FastifyInstance } from 'fastify'
import { InvalidOption } from '../core/errors.js'
import type { IdempotencyStore } from '../core/store.js'
import type { IdempotencyOptions } from './types.js'

/** The built-in stores are handed in, so that this layer does not depend on them. */
export interface StoreFactories {
  postgres: (pool: never) => IdempotencyStore
  redis: (client: never) => IdempotencyStore
  memory: () => IdempotencyStore
}

export function chooseStore (fastify: FastifyInstance, choice: IdempotencyOptions['store'], factories: StoreFactories): IdempotencyStore {
  if (typeof choice === 'object') return choice
  if (choice === 'memory') return factories.memory()

  const { pg, redis } = fastify as { pg?: { pool?: unknown }, redis?: { defineCommand?: unknown } }
  if (choice === 'postgres' || (choice === undefined && pg !== undefined)) {
    if (pg?.pool === undefined) throw missingClient('postgres', 'pg', 'postgresStore(fastify.pg.yourName.pool)')
    return factories.postgres(pg.pool as never)
  }
  if (choice === 'redis' || redis !== undefined) {
    if (typeof redis?.defineCommand !== 'function') throw missingClient('redis', 'redis', 'redisStore(fastify.redis.yourName)')
    return factories.redis(redis as never)
  }
  throw new InvalidOption(
    'there is no "store". Register @fastify/postgres or @fastify/redis before this plugin, to use \'postgres\' or \'redis\'; ' +
    'or, for tests and development, pass { store: \'memory\' }, which forgets every key on restart'
  )
}

function missingClient (store: string, decorator: string, example: string): Error {
  return new InvalidOption(
    `the '${store}' store needs an unnamed fastify.${decorator}. Register @fastify/${store} before this plugin, or pass { store: ${example} }`
  )
}
