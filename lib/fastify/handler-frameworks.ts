// NestJS and tRPC authenticate inside the Fastify handler. A replay skips that handler, so it would give a stored answer
// to a caller whose token has expired or whose signature is missing. Start-up refuses to protect their routes.
import type { FastifyInstance } from 'fastify'
import { InvalidOption } from '../core/errors.js'
import { requestHooksOf } from './route-contexts.js'

// Nest wraps its handlers and marks neither them nor the app. But its adapter gives the app two functions that read
// the adapter's members: a version strategy if it made the app itself, and in later versions an `onRequest` hook.
const NEST_ADAPTER_MEMBER = /\bthis\.(?:versioningOptions|onRequestHook)\b/

interface RouterConfig {
  constraints?: { version?: { deriveConstraint?: unknown } }
}

/** Throws if the routes of `scope` belong to a framework that authenticates inside the handler. */
export function refuseHandlerFramework (routeName: string, scope: FastifyInstance): void {
  const skipped = isNestApp(scope) ? "NestJS's guards" : isTrpcScope(scope) ? "tRPC's context and middleware" : null
  if (skipped === null) return
  throw new InvalidOption(
    `${routeName} cannot be protected, because a replay would skip ${skipped}. Register the plugin with ` +
    '{ methods: [] } and call fastify.idempotency.run after authentication. If every caller is authenticated and ' +
    'authorised before the handler, in a hook, a middleware or a gateway, set { authenticatedBeforeHandler: true }'
  )
}

/** Nest declares every route on the root instance. A child scope inherits from its parent, and has ordinary routes. */
function isNestApp (scope: FastifyInstance): boolean {
  if (Object.getPrototypeOf(scope) !== Object.prototype) return false
  // Fastify moved `constraints` into `routerOptions` during version 5.
  const config = scope.initialConfig as RouterConfig & { routerOptions?: RouterConfig }
  const versionStrategy = (config.routerOptions?.constraints ?? config.constraints)?.version
  const functions = [versionStrategy?.deriveConstraint, ...requestHooksOf(scope)]
  return functions.some(source => NEST_ADAPTER_MEMBER.test(String(source)))
}

function isTrpcScope (scope: FastifyInstance): boolean {
  return scope.pluginName.includes('fastifyTRPCPlugin')
}
