import type { FastifyInstance, RouteOptions } from 'fastify'

/** What the benchmark tells one server process. */
export interface Settings {
  readonly protection: 'none' | 'ceiling' | 'plugin' | 'node-idempotency' | 'powertools' | 'textbook'
  readonly store?: 'redis' | 'cluster' | 'postgres' | 'memory'
  /** How many replicas Redis has. */
  readonly replicas?: number
  /** The handler inserts its payment: in the protection's transaction, or on its own when there is no protection. */
  readonly transactional?: boolean
  /** How the plugin's handler inserts. `share` is `defer` with `shareCommits`. Default: `query`. */
  readonly write?: 'query' | 'defer' | 'share' | 'record'
  /** The handler pays inside a step. */
  readonly step?: boolean
  /** The plugin has `encryptionKeys`. */
  readonly encrypts?: boolean
  /** The process serves no payments, and makes calls to a protected function when asked. */
  readonly calls?: boolean
  /** Duplicates wait for the first answer. */
  readonly waits?: boolean
  readonly pool?: { readonly pipeline?: boolean, readonly idleTimeoutMillis?: number }
  readonly ttlMs?: number
  /** The folder that holds the compiled plugin. */
  readonly build?: string
  readonly redisUrl?: string
  readonly postgresUrl?: string
}

export type Route = Pick<RouteOptions, 'handler' | 'config'>

/** Sets an app up for one way of protecting, and returns how a handler becomes a protected route. */
export type Protection = (app: FastifyInstance, settings: Settings) => Promise<(handler: Route['handler']) => Route>

/** The one client's secret, in the benchmark's app and in the payments service. */
export const API_KEY = 'bench_4f9c1d7e2b8a46c3905e7d1f6a3b8c20'

export const DAY_MS = 24 * 60 * 60 * 1000
export const WAIT_MS = 15_000
