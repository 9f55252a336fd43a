import Fastify, { type FastifyInstance } from 'fastify'
import auth from './plugins/auth.js'
import type { Config } from './plugins/config.js'
import database from './plugins/database/index.js'
import docs from './plugins/docs.js'
import drain from './plugins/drain.js'
import idempotency from './plugins/idempotency.js'
import jsonBody from './plugins/json-body.js'
import metrics from './plugins/metrics.js'
import problems, { problemServerOptions } from './plugins/problems.js'
import redis from './plugins/redis.js'
import redisOperations from './plugins/redis-operations.js'
import unresolvedMetrics from './plugins/unresolved-metrics.js'
import healthRoutes from './routes/health.js'
import paymentRoutes from './routes/payments.js'
import refundRoutes from './routes/refunds.js'

/** Builds the payments service. A request gets 408 unless all of it arrives within `requestTimeoutMs`. */
export function buildApp (config: Config, requestTimeoutMs = 30_000): FastifyInstance {
  const app = Fastify({
    ...problemServerOptions,
    logger: { level: config.LOG_LEVEL },
    // Ajv's defaults would turn `true` into an amount of 1 and drop a misspelt `curency`.
    ajv: { customOptions: { coerceTypes: false, removeAdditional: false, verbose: true } },
    bodyLimit: 16 * 1024,
    requestTimeout: requestTimeoutMs,
    // With Node's defaults, a body would get at least the headers' 60 s, and late requests are found only every 30 s.
    http: { headersTimeout: requestTimeoutMs, connectionsCheckingInterval: 250 },
    // A request that arrives during shutdown is served: see plugins/drain.ts.
    return503OnClosing: false,
    // Creating the embedded database, or waiting for another instance's migration, takes a while.
    pluginTimeout: 120_000
  })

  app.register(problems)
  app.register(jsonBody)
  app.register(drain)
  app.register(auth, config)
  app.register(docs, config)
  app.register(metrics)
  app.register(database, config)
  if (config.IDEMPOTENCY_STORE === 'redis') {
    app.register(redis, config)
    app.register(redisOperations, config)
  }
  app.register(idempotency, config)
  app.register(unresolvedMetrics)

  app.register(healthRoutes)
  app.register(paymentRoutes)
  app.register(refundRoutes)
  return app
}
