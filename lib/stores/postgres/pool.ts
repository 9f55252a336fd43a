import type { Duplex } from 'node:stream'
import type { QueryConfig, QueryResult } from '../../core/store.js'

/** The part of a `pg` client that the store uses, so that nobody needs pg's types to compile. */
export interface PostgresClient {
  readonly pipeline?: boolean
  readonly processID?: number | null
  readonly connection?: { stream: Pick<Duplex, 'cork' | 'uncork' | 'destroy'> }
  escapeLiteral: (text: string) => string
  query: <Row>(query: string | QueryConfig, values?: readonly unknown[]) => Promise<QueryResult<Row>>
  release: (destroy?: boolean) => void
  on: (event: 'error', listener: (error: Error) => void) => unknown
  off: (event: 'error', listener: (error: Error) => void) => unknown
}

/** A `pg` pool. */
export interface PostgresPool {
  readonly options: { max: number }
  readonly ending: boolean
  connect (onConnect: (error: Error | undefined, client: unknown) => void): void
  end (): Promise<void>
  on (event: 'error', listener: (error: Error) => void): unknown
  on (event: 'connect', listener: (client: unknown) => void): unknown
  off (event: 'error', listener: (error: Error) => void): unknown
  emit (event: 'connect', client: unknown): unknown
}

/** A second pool to the same database, set up as the first is. */
export function siblingOf (pool: PostgresPool, size: number, timeoutMs: number): PostgresPool {
  const Pool = pool.constructor as new (options: object) => PostgresPool
  // The pool hides its password from spreading.
  const { password } = pool.options as { password?: unknown }
  const sibling = new Pool({ ...pool.options, password, max: size, min: 0, pipeline: false, connectionTimeoutMillis: timeoutMs })
  // That is where apps set a search path or a role.
  sibling.on('connect', client => pool.emit('connect', client))
  return sibling
}

/** The SQLSTATE of an error that the server sent for a statement. Anything else is the connection's failure. */
export function sqlStateOf (error: unknown): string | undefined {
  const { code, severity } = Object(error) as { code?: string, severity?: string }
  // `severity` is translated, so classes tell what ended the session: connection, operator, system, idle timeout.
  return severity === undefined || /^(08|57P|58|XX|25P0[34])/.test(code ?? '') ? undefined : code
}

/** After a failover this server may be read-only for good, and only a new connection finds the primary. */
export function isFromStandby (error: unknown): boolean {
  return sqlStateOf(error) === '25006'
}
