import type { FastifyInstance, FastifyPluginAsync, FastifyRequest } from 'fastify'
import fastifyPlugin from 'fastify-plugin'
import { Engine } from '../core/engine.js'
import { InvalidOption, StoreError } from '../core/errors.js'
import { KeyAdmin } from '../core/key-admin.js'
import { policyOf } from '../core/policy.js'
import type { IdempotencyStore, StoreContext } from '../core/store.js'
import { chooseStore, type StoreFactories } from './choose-store.js'
import { kState } from './hooks.js'
import { pluginSettings } from './options.js'
import { afterServerCloses } from './route-contexts.js'
import { protectRoutes } from './routes.js'
import { createRun } from './run.js'
import type { IdempotencyOptions } from './types.js'

// One store may serve several registrations. The first opens it and the last closes it.
const openStores = new WeakMap<IdempotencyStore, { users: number, opened: Promise<void> | undefined }>()

export function createPlugin (factories: StoreFactories): FastifyPluginAsync<IdempotencyOptions> {
  async function idempotencyPlugin (fastify: FastifyInstance, options: IdempotencyOptions): Promise<void> {
    const settings = pluginSettings(options, fastify.supportedMethods)
    const store = chooseStore(fastify, settings.store, factories)
    const policy = policyOf(settings.routeDefaults)
    if (policy.transactional && store.begin === undefined) throw new InvalidOption('"transactional" needs the Postgres store')

    const engine = new Engine(store, settings.timeoutMs, settings.keyring)
    const run = createRun(engine, settings.routeDefaults, store.begin !== undefined, fastify.log)
    fastify.decorate('idempotency', Object.assign(new KeyAdmin(store, engine, policy), { run }))
    if (!fastify.hasRequestDecorator('idempotency')) {
      // A getter costs an unprotected request nothing.
      fastify.decorateRequest('idempotency', { getter (this: FastifyRequest) { return this[kState]?.run?.context ?? null } })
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
