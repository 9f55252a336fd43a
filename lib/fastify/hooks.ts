// The hooks of a protected route, in the order in which a request meets them. They take callbacks, and finish
// synchronously when they have nothing to do, because a hook that awaits would change what Fastify does with an answer
// that was sent and not returned.
import { parseKeyHeader } from '../core/key.js'
import { exposeHeaders } from './reply-headers.js'
import { type ProtectedRoute, RequestState } from './request-state.js'
import type { RouteHooks } from './route-contexts.js'

export const kState = Symbol('idempotency.state')

declare module 'fastify' {
  interface FastifyRequest {
    [kState]?: RequestState
  }
}

export function hooksFor (route: ProtectedRoute): RouteHooks {
  const ownHeaders = [route.settings.replayHeader, 'Retry-After']
  return {
    onArrival (request, reply, done) {
      const endpoint = route.endpoints.get(request.method)
      if (endpoint !== undefined) request[kState] = new RequestState(route, endpoint, request, reply)
      done()
    },

    onRequest (request, _reply, done) {
      const state = request[kState]
      if (state === undefined || route.settings.key !== undefined) done()
      else if (state.acceptKey(parseKeyHeader(request.headers[route.settings.lowerCaseHeader]))) done()
    },

    preHandler (request, _reply, done) {
      const state = request[kState]
      if (state === undefined) done()
      // Fastify still runs this hook if an earlier one answered, or called `callNotFound`, without returning the reply.
      // Such a request must not claim its key.
      else if (!state.isAnswered && !request.is404) state.admit(done)
    },

    wrapHandler: handler => (request, reply) => {
      const run = request[kState]?.run
      return run == null ? handler(request, reply) : run.call(handler)
    },

    onSend (request, _reply, payload, done) {
      const state = request[kState]
      if (state === undefined) done(null, payload)
      else state.onSend(payload, done)
    },

    onLastSend (request, reply, payload, done) {
      if (request[kState] !== undefined) exposeHeaders(reply, ownHeaders)
      done(null, payload)
    },

    onError (request, _reply, error, done) {
      request[kState]?.onError(error)
      done()
    }
  }
}
