import { once } from 'node:events'
import type { Cluster, Redis } from 'ioredis'
import { Deadlines } from '../core/deadlines.js'
import { StoreError } from '../core/errors.js'
import type { IdempotencyStore } from '../core/store.js'
import { postgresStore } from '../stores/postgres/index.js'
import { redisStore } from '../stores/redis/index.js'
import type { Command } from './arguments.js'
import { UsageError } from './exit.js'
import { targetOf } from './target.js'

export interface Connection {
  /** Not yet open. */
  store: IdempotencyStore
  end: () => unknown
}

export async function connect (command: Command, timeoutMs: number): Promise<Connection> {
  const { kind, url } = targetOf(command, process.env)
  return kind === 'postgres' ? connectPostgres(url, command, timeoutMs) : connectRedis(url, command, timeoutMs)
}

function connectPostgres (url: string, { name, flags: { table, schema } }: Command, timeoutMs: number): Connection {
  const { Pool } = loadDriver<typeof import('pg')>('pg')
  const pool = new Pool({ connectionString: url, max: 1, connectionTimeoutMillis: timeoutMs })
  const store = postgresStore(pool, { table, schema, migrate: name === 'migrate', connections: 0, reapIntervalMs: 0 })
  return { store, end: () => pool.end() }
}

async function connectRedis (url: string, { flags: { prefix, cluster } }: Command, timeoutMs: number): Promise<Connection> {
  const ioredis = loadDriver<typeof import('ioredis')>('ioredis')
  const node = new ioredis.Redis(url, { lazyConnect: cluster === true, retryStrategy: null })
  const { host, port, username, password, tls } = node.options
  const client: Redis | Cluster = cluster === true
    ? new ioredis.Cluster([{ host, port }], { clusterRetryStrategy: () => null, redisOptions: { username, password, tls } })
    : node
  // An operator must be able to get in on any server, even one that the app would refuse or that has lost a replica.
  const store = redisStore(client, { prefix, allowEviction: true, durability: 'unchecked' })
  const deadlines = new Deadlines(timeoutMs)
  // This rejects on any error, such as a database number that does not exist, after which ioredis would use number 0.
  await deadlines.limit(() => once(client, 'ready')).catch((error: Error) => {
    throw new StoreError(`cannot connect to Redis: ${error.message}`, false)
  })
  // One node holds a part of the keys, so a listing of it would look complete and not be.
  // A user who may not run INFO is let in without this check.
  if (client === node && /^cluster_enabled:1/m.test(await deadlines.limit(() => node.info('cluster').catch(() => '')))) {
    throw new UsageError('this is a node of a Redis Cluster; add --cluster')
  }
  return { store, end: () => client.disconnect() }
}

/** Loads a driver from the project in which the program is run, because this package depends on neither driver. */
function loadDriver<Driver> (name: string): Driver {
  let path: string
  try {
    path = require.resolve(name, { paths: [process.cwd()] })
  } catch {
    throw new UsageError(
      `the "${name}" package is not installed here. Run this in your app's folder, or: npm install ${name}`
    )
  }
  return require(path) as Driver
}
