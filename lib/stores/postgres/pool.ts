import type { Duplex } from 'node:stream'
import { InvalidOption } from '../../core/errors.js'
import type { QueryConfig, QueryResult } from '../../core/store.js'

export interface Notice {
  routine?: string
}

/** A parameter as it goes to Postgres. */
export type WireValue = string | Buffer | null

/** The connection of a `pg` client, whose methods each write one message of the Postgres protocol. */
export interface Wire {
  stream: Pick<Duplex, 'destroy'> & Partial<Pick<Duplex, 'cork' | 'uncork'>>
  parse: (statement: { name: string, text: string }) => void
  bind: (portal: { statement: string, values: readonly WireValue[] }) => void
  execute: () => void
  close: (target: { type: 'S', name: string }) => void
  sync: () => void
  on: (event: 'commandComplete', listener: (message: { text: string }) => void) => unknown
}

/** An instance of `pg.Query`. The client calls its methods to write it, and to hand it each message of the reply. */
export interface Submittable {
  name?: string
  binary?: boolean
  query_timeout?: number
  callback?: (error: Error | null) => void
  submit (wire: unknown): unknown
  handleRowDescription: () => void
  handleDataRow: (message: { fields: Array<string | null> }) => void
  handleCommandComplete: () => void
}

export type QueryClass = new (text: string, values?: readonly unknown[]) => Submittable

/** The part of a `pg` client that the store uses, so that users do not need pg's types to compile. */
export interface PostgresClient {
  readonly pipeline?: boolean
  readonly processID?: number | null
  readonly connection: Wire
  readonly connectionParameters?: { query_timeout?: unknown }
  escapeLiteral: (text: string) => string
  query: <Row>(query: string | QueryConfig | Submittable, values?: readonly unknown[]) => Promise<QueryResult<Row>>
  release: (destroy?: boolean) => void
  on: (event: 'error' | 'notice', listener: (notice: Notice) => void) => unknown
  off: (event: 'error' | 'notice', listener: (notice: Notice) => void) => unknown
}

/** A `pg` pool. */
export interface PostgresPool {
  readonly options: { max: number }
  readonly ending: boolean
  connect (): Promise<unknown>
  end (): Promise<void>
  on (event: 'error', listener: (error: Error) => void): unknown
  on (event: 'connect', listener: (client: unknown) => void): unknown
  off (event: 'error', listener: (error: Error) => void): unknown
  emit (event: 'connect', client: unknown): unknown
}

/** The members of pg's pool that a subclass's types need not declare. */
interface BasePool {
  constructor: new (options: object) => PostgresPool
  connect (onConnect: (error: Error | undefined, client: PostgresClient) => void): void
}

interface ClientClass {
  prototype: Partial<PostgresClient>
  Query: QueryClass
}

function clientClassOf (pool: PostgresPool): ClientClass | undefined {
  return (pool as { Client?: ClientClass }).Client
}

/** The plugin does not depend on `pg`, so it reaches this class through the app's pool. */
export function queryClassOf (pool: PostgresPool): QueryClass {
  return clientClassOf(pool)!.Query
}

/** The prototype of pg's own pool class, however many subclasses lie between. */
function basePrototypeOf (pool: PostgresPool): BasePool {
  let base: object = pool
  while ('connect' in Object.getPrototypeOf(base)) base = Object.getPrototypeOf(base)
  return base as BasePool
}

export function checkPool (pool: PostgresPool): void {
  if (typeof pool?.connect !== 'function' || typeof pool.options?.max !== 'number') {
    throw new InvalidOption('postgresStore takes a pg Pool, such as fastify.pg.pool')
  }
  // The native client lacks this method. It also cannot return binary results, which the store depends on.
  const Client = clientClassOf(pool)
  if (Client !== undefined && Client.prototype.escapeLiteral === undefined) {
    throw new InvalidOption('postgresStore does not support pg-native. Give it a pool from "new pg.Pool()", and ' +
      'do not set NODE_PG_FORCE_NATIVE or the "native" option of @fastify/postgres for that pool')
  }
}

/**
 * Opens a second pool to the same database with the same settings. It is of pg's own class, because a
 * subclass's constructor may take other arguments.
 */
export function siblingOf (pool: PostgresPool, size: number, timeoutMs: number): PostgresPool {
  const Pool = basePrototypeOf(pool).constructor
  // The password is not enumerable, so spreading the options leaves it out.
  const { password } = pool.options as { password?: unknown }
  const overrides = { max: size, min: 0, pipeline: false, connectionTimeoutMillis: timeoutMs }
  const sibling = new Pool({ ...pool.options, password, Client: clientClassOf(pool), ...overrides })
  // Apps set a search path or a role in this event.
  sibling.on('connect', client => pool.emit('connect', client))
  return sibling
}

/**
 * Checks a client out and passes it to `wrap`. We use pg's callback, because the client may emit an error before
 * a promise's next turn. A subclass that overrides `connect` often supports only the promise.
 */
export function connect<Wrapped> (pool: PostgresPool, wrap: (client: PostgresClient) => Wrapped): Promise<Wrapped> {
  const base = basePrototypeOf(pool)
  if (pool.connect !== base.connect) return pool.connect().then(client => wrap(client as PostgresClient))
  return new Promise((resolve, reject) => {
    base.connect.call(pool, (error, client) => error ? reject(error) : resolve(wrap(client)))
  })
}

/** Whether Postgres sent the error, which may or may not have ended the connection. */
export function isFromServer (error: unknown): boolean {
  return 'severity' in Object(error)
}

/** The SQLSTATE with which the server refused a statement, or undefined if the connection failed. */
export function sqlStateOf (error: unknown): string | undefined {
  const { code, severity } = Object(error) as { code?: string, severity?: string }
  // `severity` is translated, so we tell a fatal error by its class: connection, operator, system or idle timeout.
  return severity === undefined || /^(08|57P|58|XX|25P0[34])/.test(code ?? '') ? undefined : code
}

export const READ_ONLY = '25006'

/** After a failover the server may be read-only for good, and only a new connection finds the new primary. */
export function isFromStandby (error: unknown): boolean {
  return sqlStateOf(error) === READ_ONLY
}
