import { setTimeout as sleep } from 'node:timers/promises'
import type { FastifyPluginAsync } from 'fastify'
import { Problem } from '../plugins/problems.js'

const PROBE_TIMEOUT_MS = 2000

/** These routes need no API key. Monitors poll them often, so their requests are not logged. */
const operational = (summary: string) => ({
  config: { public: true },
  logLevel: 'warn' as const,
  schema: { summary, tags: ['operations'], security: [] }
})

const succeedsInTime = (probe: Promise<unknown>): Promise<boolean> =>
  Promise.race([probe.then(() => true, () => false), sleep(PROBE_TIMEOUT_MS, false, { ref: false })])

const healthRoutes: FastifyPluginAsync = async app => {
  app.get('/health', operational('The process is running'), async () => ({ status: 'ok' }))

  app.get('/ready', operational('The database and the idempotency store answer'), async () => {
    const [database, store] = await Promise.all([
      succeedsInTime(app.pg.query('SELECT 1')),
      succeedsInTime(app.idempotency.inspect({ key: 'readiness-probe' }))
    ])
    if (database && store) return { status: 'ready' }
    const down = [!database && 'the database', !store && 'the idempotency store'].filter(Boolean)
    throw new Problem(503, 'not_ready', `No answer from ${down.join(' or ')}.`)
  })

  app.get('/metrics', operational('Prometheus metrics'), async (_request, reply) => {
    reply.type(app.metrics.contentType)
    return app.metrics.metrics()
  })
}

export default healthRoutes
