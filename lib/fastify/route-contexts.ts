// This is the one file that reaches into Fastify, because no public hook can do what the plugin needs. `onRoute` never
// sees a route that is declared after a `register` that was not awaited, and an instance hook runs before the route's
// own authentication. So we find the finished routes at start-up and edit their hook lists. If Fastify's internals
// are not as we expect, start-up fails, so that no route is left unprotected.
import { IncomingMessage, ServerResponse } from 'node:http'
import { Socket } from 'node:net'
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
  schema?: { operationId?: string }
  handler: Handler
  onRequest: RequestHook[] | null
  preParsing: unknown[] | null
  preValidation: unknown[] | null
  preHandler: RequestHook[] | null
  onTimeout: unknown[] | null
  handlerTimeout?: number
  Request: new (...parts: unknown[]) => FastifyRequest
  Reply: new (...parts: unknown[]) => FastifyReply
}

export interface RouteHooks {
  /** The first `onRequest` hook, so it sees the request before anything has read or answered it. */
  onArrival: RequestHook
  /** These two run last of their kind, and so after every authentication hook. */
  onRequest: RequestHook
  preHandler: RequestHook
  /** These two run first of their kind, so the handler's own bytes are stored, and a replay passes other hooks once. */
  onSend: PayloadHook
  onError: PayloadHook
  /** The last `onSend` hook, so it sees the headers that every other hook has set. */
  onLastSend: PayloadHook
  wrapHandler: (handler: Handler) => Handler
}

const UnsupportedFastify = createError<[version: string, cause: string]>(
  'FST_IDEMPOTENCY_UNSUPPORTED_FASTIFY',
  'fastify-idempotency-key cannot protect routes on Fastify %s, because %s. Upgrade the plugin'
)

/** A route that `onRoute` has seen. Later `onRoute` hooks may still change the method in its options. */
export interface DeclaredRoute {
  url: string
  options: { method: string | string[] }
}

/** Every route of the app, with its constraints. Their hook lists are final from `onReady` on. */
export function routeContextsOf (fastify: FastifyInstance, declared: DeclaredRoute[]): Map<RouteContext, object> {
  return new Map(fastify.supportedMethods.flatMap(method => {
    const found: Array<[RouteContext, constraints: object]> = []
    const collect = ({ store, opts }: { store: RouteContext, opts: { constraints?: object } }): object => {
      if (!isRouteContext(store)) throw new UnsupportedFastify(fastify.version, 'a route has an unknown shape')
      found.push([store, opts.constraints ?? {}])
      return {}
    }
    // The router shows each route to `buildPrettyMeta`. Fastify tries to set its own function there, which we ignore.
    const options = { method, includeMeta: true, get buildPrettyMeta () { return collect }, set buildPrettyMeta (_) {} }
    const printed = fastify.printRoutes(options as Parameters<FastifyInstance['printRoutes']>[0])

    // Two public sources say which routes exist: the printed tree, and `onRoute`. We must have found all that they name.
    const urls = new Set(found.map(([{ config }]) => config.url))
    const missed = declared.find(({ url, options }) => [options.method].flat().includes(method) && !urls.has(url))
    if (missed !== undefined || printed.split(` (${method})`).length - 1 > found.length) {
      const what = missed === undefined ? `every ${method} route` : `${method} ${missed.url}`
      throw new UnsupportedFastify(fastify.version, `it cannot find ${what}`)
    }
    return found
  }))
}

function isRouteContext (context: RouteContext | undefined): boolean {
  return typeof context?.handler === 'function' && typeof context.server?.printRoutes === 'function' &&
    typeof context.config?.url === 'string' && typeof context.Reply === 'function' &&
    [context.onRequest, context.preHandler, context.onSend, context.onError]
      .every(hooks => hooks === null || Array.isArray(hooks))
}

/** Reads a member that Fastify keeps under a symbol of its own. */
function internalOf (owner: object, symbolName: string, version: string, causeIfMissing: string): unknown {
  const key = Object.getOwnPropertySymbols(owner).find(({ description }) => description === symbolName)
  if (key === undefined) throw new UnsupportedFastify(version, causeIfMissing)
  return Reflect.get(owner, key)
}

/** A plugin's instance inherits from its parent's. Only the root's `ready` waits for the `onReady` hooks. */
export function rootOf (instance: FastifyInstance): FastifyInstance {
  const parent = Object.getPrototypeOf(instance) as FastifyInstance
  return 'ready' in parent ? rootOf(parent) : instance
}

/** A scope's `onRequest` hooks as they were added. A route's own list has only bound copies. */
export function requestHooksOf (scope: FastifyInstance): unknown[] {
  const hooks = internalOf(scope, 'fastify.hooks', scope.version, 'the app has no list of hooks')
  return (hooks as { onRequest: unknown[] }).onRequest
}

/** Whether a timer of Fastify's, or a hook that is given the reply, could answer while the handler is at work. */
export function isInterruptible (context: RouteContext): boolean {
  const { onRequest, preParsing, preValidation, preHandler, onTimeout, handlerTimeout = 0 } = context
  return handlerTimeout > 0 || (onRequest ?? preParsing ?? preValidation ?? preHandler ?? onTimeout) !== null
}

export function installHooks (context: RouteContext, hooks: RouteHooks): void {
  context.onRequest = [hooks.onArrival, ...context.onRequest ?? [], hooks.onRequest]
  context.preHandler = [...context.preHandler ?? [], hooks.preHandler]
  context.handler = hooks.wrapHandler(context.handler)

  // `reply.callNotFound()` moves the request to a context that each route has for the purpose.
  const { version } = context.server
  const notFound = internalOf(context, 'fastify.404ContextKey', version, 'a route has no context for callNotFound')
  for (const answering of [context, notFound as AnswerHooks]) {
    answering.onSend = [hooks.onSend, ...answering.onSend ?? [], hooks.onLastSend]
    answering.onError = [hooks.onError, ...answering.onError ?? []]
  }
}

/** A reply of the route that has no client and no hooks. `payload` resolves to what its `send` would have written. */
export function detachedReply (context: RouteContext): { reply: FastifyReply, payload: Promise<unknown> } {
  const withoutHooks = Object.assign(Object.create(context) as RouteContext, { preSerialization: null })
  const payload = new Promise((resolve, reject) => {
    withoutHooks.onSend = [(_request, _reply, serialized) => resolve(serialized)]
    withoutHooks.onError = [(_request, _reply, error) => reject(error)]
  })
  const { log } = context.server
  const raw = new IncomingMessage(new Socket())
  const request = new context.Request('resume', {}, raw, {}, log, withoutHooks)
  return { reply: new context.Reply(new ServerResponse(raw), request, log), payload }
}

/**
 * Calls `listener` once the server has closed, and before any `onClose` hook ends a pool that a handler still needs.
 * The newest `onClose` hook runs first, so ours is added during closing, when only the boot library still accepts one.
 */
export function afterServerCloses (fastify: FastifyInstance, listener: () => Promise<void>): void {
  const { onClose } = fastify as { onClose?: (hook: () => Promise<void>) => void }
  if (typeof onClose !== 'function') throw new UnsupportedFastify(fastify.version, 'it has no onClose method')
  fastify.addHook('preClose', async () => { onClose.call(fastify, listener) })
}
