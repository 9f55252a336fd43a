import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import pg from 'pg'
import { startPostgres } from '../../test/support/servers.js'
import { postgresCpuMicros } from './cpu.js'
import type { Store } from './store.js'

export interface PostgresStore extends Store {
  readonly client: pg.Client
  /** Refunds count too. */
  countPayments (): Promise<number>
  /** Whether a client's write is under way, as one may be for long on a slow disk. */
  isWriting (): Promise<boolean>
}

const KEY_TABLES = ['idempotency_keys', 'textbook_keys']
const PAYMENT_TABLES = ['payments', 'refunds', 'bench_payments']

export async function openPostgres (settings: Record<string, string>): Promise<PostgresStore> {
  const server = await startPostgres({ settings: { fsync: 'on', synchronous_commit: 'on', max_connections: 200, ...settings } })
  const client = new pg.Client(server.url)
  await client.connect()
  await client.query(readFileSync(join(__dirname, '../app/schema.sql'), 'utf8'))
  const { rows: [about] } = await client.query(`
    SELECT pg_backend_pid() AS pid, split_part(current_setting('server_version'), ' ', 1) AS version,
      (SELECT string_agg(name || ' ' || current_setting(name), ', ') FROM unnest($1::text[]) name) AS settings`,
  [[...new Set(['fsync', 'synchronous_commit', 'shared_buffers', ...Object.keys(settings)])]])

  // The plugin and the service create their tables when they start.
  async function existing (tables: string[]): Promise<string[]> {
    const { rows } = await client.query('SELECT name FROM unnest($1::text[]) name WHERE to_regclass(name) IS NOT NULL', [tables])
    return rows.map(row => row.name)
  }

  async function count (tables: string[]): Promise<number> {
    const counts = (await existing(tables)).map(table => `(SELECT count(*) FROM ${table})`)
    return Number((await client.query(`SELECT ${counts.join(' + ')} AS total`)).rows[0].total)
  }

  return {
    client,
    url: server.url,
    description: `PostgreSQL ${about.version} (${about.settings})`,
    cpuMicros: async () => postgresCpuMicros(about.pid),
    countRecords: () => count(KEY_TABLES),
    countPayments: () => count(PAYMENT_TABLES),
    async isWriting () {
      const writers = "SELECT FROM pg_stat_activity WHERE backend_type = 'client backend' AND backend_xid IS NOT NULL"
      return (await client.query(writers)).rowCount !== 0
    },
    async empty () {
      await client.query(`TRUNCATE ${(await existing([...KEY_TABLES, ...PAYMENT_TABLES, 'operations'])).join(', ')} CASCADE`)
      // Otherwise a checkpoint that one contender's writes made due lands in another's turn.
      await client.query('CHECKPOINT')
    },
    async stop () {
      await client.end()
      await server.stop()
    }
  }
}
