// These take callbacks and finish synchronously for any request that they do not own. A hook that awaits
// would change what Fastify does with an answer that was sent and not returned.
import { parseKeyHeader } from '../core/key.js'
import { Exchange, type ProtectedRoute } from './exchange.js'
import type { RouteHooks } from './route-contexts.js'
import { kExchange } from './state.js'

export function hooksFor (route: ProtectedRoute): RouteHooks {
  return {
    onRequest (request, reply, done) {
      if (!route.methods.includes(request.method)) return done()
      if (request[kExchange] === null) return
      const exchange = request[kExchange] = new Exchange(route, request, reply)
      if (route.settings.key !== undefined || exchange.acceptKey(parseKeyHeader(request.headers['idempotency-key']))) done()
    },

    preHandler (request, _reply, done) {
      const exchange = request[kExchange]
      if (exchange == null) done()
      // A hook that answers, or calls `callNotFound`, and does not return the reply, lets the request go on.
      else if (!exchange.answered && !request.is404) exchange.admit(done)
    },

    wrapHandler: handler => (request, reply) => {
      const execution = request[kExchange]?.execution
      return execution == null ? handler(request, reply) : execution.run(handler)
    },

    preSerialization (request, _reply, payload, done) {
      const exchange = request[kExchange] ??= null
      if (exchange !== null) exchange.answered = true
      done(null, payload)
    },

    onSend (request, _reply, payload, done) {
      const exchange = request[kExchange] ??= null
      if (exchange === null) done(null, payload)
      else exchange.onSend(payload, done)
    },

    onError (request, _reply, error, done) {
      const exchange = request[kExchange] ??= null
      exchange?.onError(error)
      done()
    }
  }
}
