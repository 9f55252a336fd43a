import type { FastifyContextConfig, FastifyInstance } from 'fastify'
import type { Engine } from '../core/engine.js'
import { InvalidOption } from '../core/errors.js'
import type { ProtectedRoute } from './exchange.js'
import { hooksFor } from './hooks.js'
import type { DocumentedRoute } from './openapi.js'
import { checkRouteOptions, type PluginSettings, withDefaults } from './options.js'
import { installHooks, isInterruptible, routeContextsOf } from './route-contexts.js'

export function protectedMethods (method: string | string[], config: FastifyContextConfig | undefined, plugin: PluginSettings): string[] {
  const own = config?.idempotency
  return own === false ? [] : [method].flat().filter(name => own !== undefined || plugin.methods.has(name))
}

/** Installs the hooks on each route for which `fastify` holds the nearest registration of the plugin. */
export function protectRoutes (fastify: FastifyInstance, plugin: PluginSettings, engine: Engine, hasTransactions: boolean): DocumentedRoute[] {
  const routes: DocumentedRoute[] = []
  for (const context of routeContextsOf(fastify)) {
    const { url, method, idempotency: own } = context.config
    const methods = protectedMethods(method, context.config, plugin)
    if (context.server.idempotency !== fastify.idempotency || methods.length === 0 || own === false) continue

    const name = `${methods.join(',')} ${url}`
    const settings = withDefaults({ ...plugin.routeDefaults, ...(own !== undefined && checkRouteOptions(name, own)) })
    if (settings.transactional && !hasTransactions) throw new InvalidOption(`"transactional" on ${name} needs the Postgres store`)

    const route: ProtectedRoute = { url, methods, settings, engine, isInterruptible: isInterruptible(context) }
    installHooks(context, hooksFor(route))
    const { schema } = context as { schema?: { operationId?: string } }
    routes.push({ server: context.server, url, methods, operationId: schema?.operationId, settings })
  }
  return routes
}
