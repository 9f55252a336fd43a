// One contender's server: the same Fastify and routes for all, under the protection that its settings name.
import formbody from '@fastify/formbody'
import Fastify from 'fastify'
import { declareCalls } from './calls.js'
import { declareRoutes } from './routes.js'
import { API_KEY, type Protection, type Settings } from './settings.js'

// Loaded on demand, so that a process holds no other contender's code and start-up times are its own.
const protections: Record<Settings['protection'], () => Promise<{ protection: Protection }>> = {
  none: async () => ({ protection: async () => handler => ({ handler }) }),
  ceiling: () => import('./ceiling.js'),
  plugin: () => import('./plugin.js'),
  'node-idempotency': () => import('./node-idempotency.js'),
  powertools: () => import('./powertools.js'),
  textbook: () => import('./textbook.js')
}

const accounts = new Map([[`Bearer ${API_KEY}`, 'acme']])

async function main (settings: Settings): Promise<void> {
  const app = Fastify()
  await app.register(formbody)
  app.addContentTypeParser('application/octet-stream', { parseAs: 'buffer' }, (_request, body, done) => done(null, body))
  app.decorateRequest('account', '')
  app.addHook('onRequest', async (request, reply) => {
    const account = accounts.get(request.headers.authorization ?? '')
    if (account === undefined) return reply.code(401).send({ error: 'unauthorized' })
    request.account = account
  })
  if (settings.store === 'postgres') {
    const { fastifyPostgres } = await import('@fastify/postgres')
    await app.register(fastifyPostgres, { connectionString: settings.postgresUrl, ...settings.pool })
  }
  const { protection } = await protections[settings.protection]()
  const protect = await protection(app, settings)
  if (settings.calls) await declareCalls(app, settings)
  else declareRoutes(app, protect, settings)
  await app.listen({ host: '127.0.0.1', port: Number(process.env.PORT) })
}

main(JSON.parse(process.argv[2]!))
