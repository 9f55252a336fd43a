import { Redis, type RedisOptions } from 'ioredis'
import pg from 'pg'

/** A pool that ends with the test. */
export function pgPool (t, url: string, options: pg.PoolConfig = {}) {
  const pool = new pg.Pool({ connectionString: url, ...options }).on('error', () => {})
  t.teardown(() => pool.end())
  return pool
}

/** A client that ends with the test. */
export function redisClient (t, url: string, options: RedisOptions = {}) {
  const client = new Redis(url, options).on('error', () => {})
  t.teardown(() => client.disconnect())
  return client
}

export async function countRows (pool: pg.Pool, from: string, values: unknown[] = []): Promise<number> {
  return (await pool.query(`SELECT count(*)::integer FROM ${from}`, values)).rows[0].count
}
