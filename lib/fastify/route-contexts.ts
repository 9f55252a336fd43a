// The one place that reaches into Fastify. No public hook can do what the plugin needs: `onRoute` never
// sees a route declared after a `register` that was not awaited, and an instance hook runs before the
// route's own authentication. So the finished routes are found at start-up, and their hook lists edited.
// If Fastify's insides are not as expected, start-up fails: no route is ever left unprotected in silence.
import createError from '@fastify/error'
import type { FastifyContextConfig, FastifyInstance, FastifyReply, FastifyRequest } from 'fastify'

export type Done = (error?: Error | null, payload?: unknown) => void
export type RequestHook = (request: FastifyRequest, reply: FastifyReply, done: Done) => void
export type PayloadHook = (request: FastifyRequest, reply: FastifyReply, payload: unknown, done: Done) => void
export type Handler = (request: FastifyRequest, reply: FastifyReply) => unknown

interface AnswerHooks {
  onSend: PayloadHook[] | null
  onError: PayloadHook[] | null
}

export interface RouteContext extends AnswerHooks {
  server: FastifyInstance
  config: FastifyContextConfig & { url: string, method: string | string[] }
  handler: Handler
  onRequest: RequestHook[] | null
  preParsing: unknown[] | null
  preValidation: unknown[] | null
  preHandler: RequestHook[] | null
  preSerialization: PayloadHook[] | null
  onTimeout: unknown[] | null
  handlerTimeout?: number
}

export interface RouteHooks {
  /** Last of their kind, so after every authentication hook. */
  onRequest: RequestHook
  preHandler: RequestHook
  /** First of their kind, so they see the handler's own bytes, and a replay passes every other hook once. */
  onSend: PayloadHook
  onError: PayloadHook
  /** Only where there are others, which could keep an answer from `onSend` for a while. */
  preSerialization: PayloadHook
  wrapHandler: (handler: Handler) => Handler
}

const UnsupportedFastify = createError<[string]>(
  'FST_IDEMPOTENCY_UNSUPPORTED_FASTIFY',
  'fastify-idempotency-key cannot protect routes on Fastify %s; upgrade the plugin'
)

/** Every route of the app. Their hook lists are final from `onReady` on. */
export function routeContextsOf (fastify: FastifyInstance): Set<RouteContext> {
  const contexts = new Set<RouteContext>()
  for (const method of fastify.supportedMethods) {
    let found = 0
    const collect = ({ store }: { store: RouteContext }): object => {
      if (!isRouteContext(store)) throw new UnsupportedFastify(fastify.version)
      contexts.add(store)
      found++
      return {}
    }
    // The router shows each route to `buildPrettyMeta`, after trying to put its own in that place.
    const options = Object.defineProperty({ method, includeMeta: true }, 'buildPrettyMeta', { get: () => collect, set: () => {} })
    const printed = fastify.printRoutes(options as Parameters<FastifyInstance['printRoutes']>[0])
    if (found === 0 && printed.includes(`(${method})`)) throw new UnsupportedFastify(fastify.version)
  }
  return contexts
}

function isRouteContext (context: RouteContext | undefined): boolean {
  return typeof context?.handler === 'function' && typeof context.server?.printRoutes === 'function' && typeof context.config?.url === 'string' &&
    [context.onRequest, context.preHandler, context.onSend, context.onError].every(hooks => hooks === null || Array.isArray(hooks))
}

/** Whether a timer of Fastify's, or a hook that is given the reply, could answer while the handler is at work. */
export function isInterruptible ({ onRequest, preParsing, preValidation, preHandler, onTimeout, handlerTimeout = 0 }: RouteContext): boolean {
  return handlerTimeout > 0 || (onRequest ?? preParsing ?? preValidation ?? preHandler ?? onTimeout) !== null
}

export function installHooks (context: RouteContext, hooks: RouteHooks): void {
  context.onRequest = [...context.onRequest ?? [], hooks.onRequest]
  context.preHandler = [...context.preHandler ?? [], hooks.preHandler]
  context.preSerialization &&= [hooks.preSerialization, ...context.preSerialization]
  context.handler = hooks.wrapHandler(context.handler)

  // `reply.callNotFound()` moves the request to a context that each route has for the purpose.
  const notFoundKey = Object.getOwnPropertySymbols(context).find(({ description }) => description === 'fastify.404ContextKey')
  if (notFoundKey === undefined) throw new UnsupportedFastify(context.server.version)
  for (const answering of [context, Reflect.get(context, notFoundKey) as AnswerHooks]) {
    answering.onSend = [hooks.onSend, ...answering.onSend ?? []]
    answering.onError = [hooks.onError, ...answering.onError ?? []]
  }
}
