import type { FastifyInstance } from 'fastify'
import { Redis } from 'ioredis'
import pg from 'pg'
import tap, { type Test } from 'tap'
import { buildApp } from '../../app.js'
import { spawnService } from '../../demo/service-process.js'
import { loadConfig } from '../../plugins/config.js'
import { postgresDatabase, redisDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { client } from './client.js'

export type Store = 'postgres' | 'redis'
export type Backend = Awaited<ReturnType<typeof backend>>

tap.setTimeout(300_000)

/** The service in this process, on a real socket. `extend` may add routes and hooks. */
export async function startApp (t: Test, env: NodeJS.ProcessEnv, extend?: (app: FastifyInstance) => void) {
  const app = buildApp(loadConfig({ LOG_LEVEL: 'silent', ...env }))
  t.teardown(() => app.close())
  extend?.(app)
  return { app, ...client(await app.listen({ host: '127.0.0.1', port: 0 })) }
}

/** The service as a process of its own, for tests that kill it or run another version of it. */
export async function startProcess (t: Test, env: NodeJS.ProcessEnv, file?: string) {
  const service = spawnService(env, file)
  t.teardown(() => service.stop('SIGKILL'))
  return { ...service, ...client(await service.listening) }
}

/** An empty database, and Redis if the store needs it, with a view of them that bypasses the service. */
export async function backend (t: Test, store: Store) {
  t.setTimeout(90_000)
  const { url } = await postgresDatabase(t)
  const redisUrl = store === 'redis' ? (await redisDatabase(t)).url : undefined
  const db = new pg.Client(url)
  await db.connect()
  t.teardown(() => db.end())
  const redis = redisUrl === undefined ? undefined : new Redis(redisUrl)
  t.teardown(() => redis?.disconnect())

  const sql = async (text: string, values?: unknown[]) => (await db.query(text, values)).rows
  const count = async (from = 'payments'): Promise<number> => (await sql(`SELECT count(*)::int FROM ${from}`))[0].count

  return {
    store,
    env: { DATABASE_URL: url, IDEMPOTENCY_STORE: store, REDIS_URL: redisUrl },
    sql,
    count,
    wipeRedis: () => redis!.flushall(),
    records: async () => redis ? (await redis.keys('idempotency:[^@]*')).length : count('idempotency_keys'),

    /** Holds every INSERT into `table` just after it has written its row, until `open`. */
    async gate (table = 'payments') {
      await sql(`
        CREATE FUNCTION wait_at_gate() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
        CREATE TRIGGER wait_at_gate AFTER INSERT ON ${table} FOR EACH ROW EXECUTE FUNCTION wait_at_gate();
        SELECT pg_advisory_lock(1)`)
      const here = 'database = (SELECT oid FROM pg_database WHERE datname = current_database())'
      return {
        reached: (inserts = 1) => until(async () => await count(`pg_locks WHERE locktype = 'advisory' AND NOT granted AND ${here}`) >= inserts),
        open: () => sql('SELECT pg_advisory_unlock(1)')
      }
    }
  }
}

export function testOnEachStore (name: string, run: (t: Test, db: Backend) => Promise<void>): void {
  for (const store of ['postgres', 'redis'] as const) tap.test(`${store}: ${name}`, async t => run(t, await backend(t, store)))
}
