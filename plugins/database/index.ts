import fastifyPostgres from '@fastify/postgres'
import type { FastifyInstance } from 'fastify'
import fp from 'fastify-plugin'
import type { PoolConfig } from 'pg'
import { ConfigError, databaseVariable, type Config } from '../config.js'
import { migrationSql } from './migrations.js'

const MAINTENANCE_INTERVAL_MS = 5 * 60_000

async function embeddedPool (app: FastifyInstance, dataDir: string): Promise<PoolConfig> {
  // We load this only when it is used, so a deployment on a Postgres server needs neither PGlite nor the native lock.
  const { openEmbedded } = await import('./embedded.js')
  const embedded = await openEmbedded(dataDir).catch((error: Error) => {
    throw new ConfigError(`Cannot use DATA_DIR (${dataDir}): ${error.message}`)
  })

  // PGlite has no autovacuum and no checkpointer, so dead rows and the log would grow for ever.
  const maintenance = setInterval(() => {
    app.pg.query('VACUUM (ANALYZE)')
      .then(() => app.pg.query('CHECKPOINT'))
      .catch(err => app.log.warn({ err }, 'database maintenance failed'))
  }, MAINTENANCE_INTERVAL_MS).unref()

  app.addHook('onClose', async () => {
    clearInterval(maintenance)
    await embedded.close()
  })
  return embedded.poolConfig
}

export default fp<Config>(async (app, config) => {
  const target = config.DATABASE_URL === undefined
    ? await embeddedPool(app, config.DATA_DIR)
    : { connectionString: config.DATABASE_URL, max: config.DATABASE_POOL_SIZE, keepAlive: true, query_timeout: 60_000 }
  const options = { ...target, pipeline: true, connectionTimeoutMillis: 5000, application_name: 'payments' }
  await app.register(fastifyPostgres, options)

  // Without a listener, an idle connection that breaks would end the process.
  app.pg.pool.on('error', error => app.log.warn(`database connection failed: ${error.message}`))

  try {
    await app.pg.query(migrationSql)
  } catch (error) {
    const { message, code } = error as NodeJS.ErrnoException
    throw new ConfigError(`Cannot use the database at ${databaseVariable(config)}: ${message || code}`)
  }
}, { name: 'database' })
