import { memoryStore, postgresStore, redisStore } from '../../lib/index.js'
import { pgPool, redisClient } from '../support/clients.js'
import { postgresDatabase, redisDatabase } from '../support/servers.js'

export const SERVER_STORES = ['postgres', 'redis'] as const
export const STORES = ['memory', ...SERVER_STORES] as const
export type StoreKind = typeof STORES[number]

export function storeAt (t, url: string, options = {}) {
  return url.startsWith('redis') ? redisStore(redisClient(t, url), options) : postgresStore(pgPool(t, url), options)
}

/** An empty store, and its server's URL. */
export async function freshStore (t, kind: StoreKind, options = {}) {
  if (kind === 'memory') return { url: '', store: memoryStore() }
  const { url } = await (kind === 'redis' ? redisDatabase(t) : postgresDatabase(t))
  return { url, store: storeAt(t, url, options) }
}
