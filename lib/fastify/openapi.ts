// @fastify/swagger reads route options that the plugin may never see (see route-contexts.ts), and a schema
// edited for its sake would change validation. So it is the finished document that gets the additions.
import type { FastifyInstance, FastifyPluginCallback } from 'fastify'
import { Misuse } from '../core/errors.js'
import type { RouteSettings } from './options.js'
import { type ApiDocument, type ApiOperation, describeOperation } from './openapi-operation.js'

export interface DocumentedRoute {
  server: FastifyInstance
  url: string
  methods: string[]
  operationId: string | undefined
  settings: RouteSettings
}

interface SwaggerHost {
  swagger: (options?: { yaml?: boolean }) => ApiDocument | string
}

/** Makes `fastify.swagger()`, where there is one, describe these routes' protection. */
export function documentRoutes (routes: DocumentedRoute[]): void {
  for (const host of new Set(routes.map(({ server }) => swaggerHostOf(server)))) {
    if (host === null) continue
    const own = routes.filter(({ server }) => swaggerHostOf(server) === host)
    const generate = host.swagger.bind(host)
    let document: ApiDocument | undefined
    let yaml: string | undefined
    host.swagger = options => {
      document ??= withRoutes(generate() as ApiDocument, own)
      return options?.yaml === true ? (yaml ??= toYaml(document)) : document
    }
  }
}

// A scope inherits its decorators from its parent.
function swaggerHostOf (scope: object | null): SwaggerHost | null {
  if (typeof (scope as Partial<SwaggerHost> | null)?.swagger !== 'function') return null
  return Object.hasOwn(scope!, 'swagger')
    ? scope as SwaggerHost
    : swaggerHostOf(Object.getPrototypeOf(scope) as object | null)
}

/** The app's own `swagger` would build its document afresh. In static mode, @fastify/swagger writes the one it is given. */
function toYaml (document: ApiDocument): string {
  const writer = (require('fastify') as () => FastifyInstance & SwaggerHost)()
  // The copy shares no objects, which YAML would write as aliases.
  const specification = { document: JSON.parse(JSON.stringify(document)) as unknown }
  loadSwagger()(writer, { mode: 'static', specification }, error => { if (error) throw error })
  return writer.swagger({ yaml: true }) as string
}

function loadSwagger (): FastifyPluginCallback<{ mode: 'static', specification: object }> {
  // Bundlers take a `require` inside `try` as optional, so an app without @fastify/swagger still builds.
  try {
    return require('@fastify/swagger')
  } catch (error) {
    throw new Misuse(`writing OpenAPI as YAML needs @fastify/swagger: ${(error as Error).message}`)
  }
}

function withRoutes (document: ApiDocument, routes: DocumentedRoute[]): ApiDocument {
  const byName = new Map<string, RouteSettings>()
  for (const { server, url, methods, operationId, settings } of routes) {
    for (const method of methods.map(name => name.toLowerCase())) {
      byName.set(`${method} ${templateOf(url)}`, settings)
      // The root of a prefix answers with and without a slash, and is documented with one.
      if (url === server.prefix) byName.set(`${method} ${templateOf(url)}/`, settings)
      // This finds a route whose URL a `transform` has rewritten.
      if (operationId !== undefined) byName.set(`${method} #${operationId}`, settings)
    }
  }

  const bases = ['', ...basePathsOf(document)]
  const paths = { ...document.paths }
  for (const [path, item] of Object.entries(paths)) {
    // Before 9.10, @fastify/swagger kept the `?` of an optional parameter.
    const template = path.replace(/\{regexp\d+\}/g, '{}').replace(/\}\?/, '}')
    for (const [method, operation] of Object.entries(item) as Array<[string, ApiOperation]>) {
      const settings = [`#${operation?.operationId}`, ...bases.map(base => base + template)]
        .map(name => byName.get(`${method} ${name}`)).find(found => found !== undefined)
      if (settings !== undefined) {
        paths[path] = { ...paths[path], [method]: describeOperation(operation, settings, document) }
      }
    }
  }
  return { ...document, paths }
}

/** `/files/:id(^\d+)/*` as OpenAPI writes it: `/files/{id}/{*}`. */
function templateOf (url: string): string {
  const flattened = url.replace(/(\([^()]*)\([^()]*\)/, '$1')
  if (flattened !== url) return templateOf(flattened)
  return url.replace(/::|:(\w*)(?:\([^)]*\))?\??|\([^)]*\)|\*/g, (match, name: string = '') =>
    match === '::' ? ':' : `{${match === '*' ? match : name}}`)
}

/** What @fastify/swagger may have taken off the front of a route's URL. */
function basePathsOf ({ basePath, servers = [] }: ApiDocument): string[] {
  const urls = servers.map(({ url, variables }) =>
    url.replace(/\{([^{}]+)\}/g, (_, name: string) => variables?.[name]?.default ?? ''))
  return [basePath ?? '', ...urls.map(url => url.replace(/^\w+:\/\/[^/]*/, ''))]
    .flatMap(base => [base, base.replace(/\/$/, '')])
}
