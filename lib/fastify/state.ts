import type { Exchange } from './exchange.js'

export const kExchange = Symbol('idempotency.exchange')

declare module 'fastify' {
  interface FastifyRequest {
    /** Null when the request was answered before the plugin saw it. */
    [kExchange]?: Exchange | null
  }
}
