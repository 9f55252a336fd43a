import type { FastifyContextConfig, FastifyInstance } from 'fastify'
import type { Engine } from '../core/engine.js'
import { InvalidOption } from '../core/errors.js'
import { Endpoint } from '../core/operation.js'
import { refuseHandlerFramework } from './handler-frameworks.js'
import { hooksFor } from './hooks.js'
import { type DocumentedRoute, documentRoutes } from './openapi.js'
import { type PluginSettings, routeSettings } from './options.js'
import { TRANSACT_CONFLICT } from './request-state.js'
import { resumeRoute } from './resume.js'
import { type DeclaredRoute, installHooks, isInterruptible, routeContextsOf } from './route-contexts.js'

/** Protects each route for which `fastify` holds the nearest registration of the plugin, once the app is ready. */
export function protectRoutes (fastify: FastifyInstance, plugin: PluginSettings, engine: Engine): void {
  const isOurs = (scope: FastifyInstance): boolean => scope.idempotency === fastify.idempotency
  const declared: DeclaredRoute[] = []

  fastify.addHook('onRoute', function (route) {
    if (!isOurs(this) || protectedMethods(route.method, route.config, plugin).length === 0) return
    declared.push({ url: route.prefix + route.routePath, options: route })
    if ((route as { pg?: { transact?: unknown } }).pg?.transact) {
      throw new InvalidOption(`${String(route.method)} ${route.url} ${TRANSACT_CONFLICT}`)
    }
  })

  fastify.addHook('onReady', async () => {
    const routes: DocumentedRoute[] = []
    for (const [context, constraints] of routeContextsOf(fastify, declared)) {
      const { url, method, idempotency: own = true } = context.config
      const methods = protectedMethods(method, context.config, plugin)
      if (!isOurs(context.server) || methods.length === 0 || own === false) continue

      const name = `${methods.join(',')} ${url}`
      const settings = routeSettings(name, own, plugin)
      if (settings.authenticatedBeforeHandler !== true) refuseHandlerFramework(name, context.server)
      if (settings.transactional && fastify.idempotency.store.begin === undefined) {
        throw new InvalidOption(`"transactional" on ${name} needs the Postgres store`)
      }
      const endpoints = new Map(methods.map(method => [method, new Endpoint(method, url, settings)]))
      if (settings.resume !== undefined) {
        if (fastify.idempotency.store.takeResumes === undefined) {
          throw new InvalidOption(`"resume" on ${name} needs the Postgres or memory store`)
        }
        for (const endpoint of endpoints.values()) resumeRoute(engine, context, endpoint, constraints, settings.resume)
      }
      const route = { endpoints, constraints, settings, engine, isInterruptible: isInterruptible(context) }
      installHooks(context, hooksFor(route))
      routes.push({ server: context.server, url, methods, operationId: context.schema?.operationId, settings })
    }
    documentRoutes(routes)
  })
}

function protectedMethods (
  method: string | string[], config: FastifyContextConfig | undefined, plugin: PluginSettings
): string[] {
  const own = config?.idempotency
  return own === false ? [] : [method].flat().filter(name => own !== undefined || plugin.methods.has(name))
}
