import { randomBytes } from 'node:crypto'
import pg from 'pg'
import { dockerAnswers, startContainer } from './containers.js'
import { settingFlags, startPostgres } from './postgres-server.js'
import { startRedis } from './redis-server.js'
import type { TestServer } from './server.js'

export { startPostgres, startRedis, type TestServer }

/** A tap test. Teardowns run last first, so clients opened later are closed before their server goes. */
interface Teardown {
  teardown (fn: () => unknown): void
}

/** A server that may be a container. No test may restart it, or have it connect to another server. */
type PlainServer = Pick<TestServer, 'url' | 'stop'>

/** The server that a run's test files share. No test crashes it, so it need not sync. */
export async function startSharedPostgres (): Promise<PlainServer> {
  const settings = { fsync: 'off', full_page_writes: 'off', max_connections: 600 }
  if (!dockerAnswers()) return startPostgres({ settings })
  const { port, stop } = await startContainer({
    image: 'postgres:17-alpine',
    command: ['postgres', ...settingFlags(settings)],
    environment: { POSTGRES_HOST_AUTH_METHOD: 'trust', POSTGRES_INITDB_ARGS: '--encoding=UTF8 --locale=C' },
    containerPort: 5432,
    // The image first runs a temporary server, to set the database up.
    ready: /ready to accept connections/,
    readyCount: 2
  })
  return { url: `postgres://postgres@127.0.0.1:${port}/postgres`, stop }
}

async function startPlainRedis (): Promise<PlainServer> {
  if (!dockerAnswers()) return startRedis()
  const { port, stop } = await startContainer({
    image: 'redis:7-alpine',
    command: ['redis-server', '--save', '', '--appendonly', 'yes'],
    containerPort: 6379,
    ready: /Ready to accept connections/
  })
  return { url: `redis://127.0.0.1:${port}`, stop }
}

let sharedUrl: Promise<string> | string | undefined = process.env.TEST_RUN_POSTGRES_URL

/** A fresh database on the run's throwaway server. A file that runs alone starts that server itself. */
export async function postgresDatabase (t: Teardown): Promise<{ url: string }> {
  const serverUrl = await (sharedUrl ??= startSharedPostgres().then(server => server.url))
  const name = `test_${randomBytes(8).toString('hex')}`
  await withClient(serverUrl, client => client.query(`CREATE DATABASE ${name}`))
  t.teardown(() => withClient(serverUrl, async client => {
    // Dropping only saves disk, so it is not worth cutting off a client that is still closing.
    const sessions = await client.query('SELECT FROM pg_stat_activity WHERE datname = $1', [name])
    if (sessions.rowCount === 0) await client.query(`DROP DATABASE ${name}`)
  }))
  return { url: new URL(name, serverUrl).href }
}

/** An empty Redis that nobody else uses. It may be a container, so a replica or its primary needs `startRedis`. */
export async function redisDatabase (t: Teardown): Promise<{ url: string }> {
  const server = await startPlainRedis()
  t.teardown(server.stop)
  return { url: server.url }
}

async function withClient (url: string, use: (client: pg.Client) => Promise<unknown>): Promise<void> {
  const client = new pg.Client(url)
  await client.connect()
  await use(client).finally(() => client.end())
}
