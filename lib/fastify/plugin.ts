import type { FastifyInstance, FastifyPluginAsync, FastifyRequest } from 'fastify'
import fastifyPlugin from 'fastify-plugin'
import type { Keyring } from '../core/encryption.js'
import { Engine } from '../core/engine.js'
import { InvalidOption, StoreError } from '../core/errors.js'
import { KeyAdmin } from '../core/key-admin.js'
import { policyOf } from '../core/policy.js'
import type { IdempotencyStore, StoreContext } from '../core/store.js'
import { kState } from './hooks.js'
import { pluginSettings } from './options.js'
import { afterServerCloses } from './route-contexts.js'
import { protectRoutes } from './routes.js'
import { createRun } from './run.js'
import type { IdempotencyHandle, IdempotencyOptions } from './types.js'

/** The built-in stores are handed in, so that this layer does not depend on them. */
export interface StoreFactories {
  postgres: (pool: never) => IdempotencyStore
  redis: (client: never) => IdempotencyStore
  memory: () => IdempotencyStore
}

// One store may serve several registrations. The first opens it and the last closes it.
const openStores = new WeakMap<IdempotencyStore, { users: number, opened: Promise<void> | undefined }>()

// A nested registration inherits the encryption keys. Otherwise, adding one to set a `scope` would turn encryption off.
const keyrings = new WeakMap<IdempotencyHandle, Keyring | undefined>()

export function createPlugin (factories: StoreFactories): FastifyPluginAsync<IdempotencyOptions> {
  async function idempotencyPlugin (fastify: FastifyInstance, options: IdempotencyOptions): Promise<void> {
    const settings = pluginSettings(options, fastify.supportedMethods)
    const store = chooseStore(fastify, settings.store, factories)
    const policy = policyOf(settings.routeDefaults)
    if (policy.transactional && store.begin === undefined) {
      throw new InvalidOption('"transactional" needs the Postgres store')
    }

    const keyring = settings.keyring ?? keyrings.get(fastify.idempotency)
    const engine = new Engine(store, settings.timeoutMs, keyring)
    const run = createRun(engine, settings.routeDefaults, store.begin !== undefined, fastify.log)
    fastify.decorate('idempotency', Object.assign(new KeyAdmin(store, engine, policy), { run }))
    keyrings.set(fastify.idempotency, keyring)
    if (!fastify.hasRequestDecorator('idempotency')) {
      // This is a getter, so that requests to unprotected routes do no work for it.
      fastify.decorateRequest('idempotency', {
        getter (this: FastifyRequest) { return this[kState]?.run?.context ?? null }
      })
    }

    const closeStore = await openStore(store, {
      timeoutMs: settings.timeoutMs,
      onError: error => fastify.log.warn({ err: StoreError.from(error) }, 'the idempotency store reported a fault')
    })
    // The server may take a long time to close, and a resume that began meanwhile would find the app half stopped.
    fastify.addHook('preClose', async () => { engine.isClosing = true })
    afterServerCloses(fastify, () => engine.close())
    fastify.addHook('onClose', async () => {
      // The engine is still open if start-up failed, or if one of the app's `preClose` hooks threw.
      await engine.close()
      await closeStore()
    })
    protectRoutes(fastify, settings, engine)
  }

  return fastifyPlugin(idempotencyPlugin, { fastify: '5.x', name: 'fastify-idempotency-key' })
}

function chooseStore (
  fastify: FastifyInstance, choice: IdempotencyOptions['store'], factories: StoreFactories
): IdempotencyStore {
  if (typeof choice === 'object') return choice
  if (choice === 'memory') return factories.memory()

  const { pg, redis } = fastify as { pg?: { pool?: unknown }, redis?: { defineCommand?: unknown } }
  if (choice === 'postgres' || (choice === undefined && pg !== undefined)) {
    if (pg?.pool === undefined) throw missingClient('postgres', 'pg', 'postgresStore(fastify.pg.yourName.pool)')
    return factories.postgres(pg.pool as never)
  }
  if (choice === 'redis' || redis !== undefined) {
    if (typeof redis?.defineCommand !== 'function') {
      throw missingClient('redis', 'redis', 'redisStore(fastify.redis.yourName)')
    }
    return factories.redis(redis as never)
  }
  throw new InvalidOption(
    'there is no "store". Register @fastify/postgres or @fastify/redis before this plugin, to use \'postgres\' or ' +
    '\'redis\'; or, for tests and development, pass { store: \'memory\' }, which forgets every key on restart'
  )
}

function missingClient (store: string, decorator: string, example: string): Error {
  return new InvalidOption(
    `the '${store}' store needs an unnamed fastify.${decorator}. Register @fastify/${store} before this plugin, ` +
    `or pass { store: ${example} }`
  )
}

/** Resolves to the function that ends this use of the store. */
async function openStore (store: IdempotencyStore, context: StoreContext): Promise<() => Promise<void>> {
  const use = openStores.get(store) ?? { users: 0, opened: openAndVerify(store, context) }
  openStores.set(store, use)
  use.users++
  try {
    await use.opened
  } catch (error) {
    openStores.delete(store)
    throw error
  }
  return async () => {
    if (--use.users > 0) return
    openStores.delete(store)
    await store.close?.()
  }
}

async function openAndVerify (store: IdempotencyStore, context: StoreContext): Promise<void> {
  await store.open?.(context)
  try {
    await store.verify?.()
  } catch (error) {
    await store.close?.()
    throw error
  }
}
