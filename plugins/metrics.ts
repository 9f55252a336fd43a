import { subscribe, unsubscribe } from 'node:diagnostics_channel'
import fp from 'fastify-plugin'
import { collectDefaultMetrics, Counter, Histogram, Registry } from 'prom-client'
import { idempotencyChannel, type IdempotencyEvent } from '../lib/index.js'

declare module 'fastify' {
  interface FastifyInstance {
    metrics: Registry
  }
}

export default fp(async app => {
  const registry = new Registry()
  collectDefaultMetrics({ register: registry })
  app.decorate('metrics', registry)

  // Labels hold route patterns, never paths or keys, so that clients cannot add series.
  const durations = new Histogram({
    name: 'http_request_duration_seconds',
    help: 'Time to answer a request.',
    labelNames: ['method', 'route', 'status'],
    buckets: [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15],
    registers: [registry]
  })
  app.addHook('onResponse', (request, reply, done) => {
    durations.observe({ method: request.method, route: request.routeOptions.url ?? 'unknown', status: reply.statusCode }, reply.elapsedTime / 1000)
    done()
  })

  const outcomes = new Counter({
    name: 'idempotency_outcomes_total',
    help: 'What the idempotency plugin did with requests.',
    labelNames: ['outcome', 'route'],
    registers: [registry]
  })
  function count (event: unknown): void {
    const { outcome, route } = event as IdempotencyEvent
    outcomes.inc({ outcome, route: route ?? '' })
  }
  subscribe(idempotencyChannel, count)
  app.addHook('onClose', async () => { unsubscribe(idempotencyChannel, count) })
}, { name: 'metrics' })
