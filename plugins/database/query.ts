import { DatabaseError, type QueryResultRow } from 'pg'
import { Problem } from '../problems.js'

/** A pool, or a request's transaction. */
export interface Queryable {
  query (text: string, values: unknown[]): Promise<{ rows: QueryResultRow[] }>
}

/** Temporary faults: connection lost, read-only, deadlock, out of resources, lock or statement timeout, shutdown. */
const TRANSIENT = /^(08|25006|40|53|55P03|57)/

const UNAVAILABLE = 'The database is unavailable. Send the request again, with the same Idempotency-Key if it had one.'

/**
 * Runs a statement. An outage becomes a 503, and any other database error is thrown as it is. A NULL comes back as
 * undefined, so that an answer leaves its member out.
 */
export async function query<Row> (db: Queryable, text: string, values: unknown[]): Promise<Row[]> {
  const { rows } = await db.query(text, values).catch((cause: unknown) => {
    if (cause instanceof DatabaseError && !TRANSIENT.test(cause.code ?? '')) throw cause
    throw new Problem(503, 'database_unavailable', UNAVAILABLE, { cause })
  })
  for (const row of rows) for (const column in row) row[column] ??= undefined
  return rows as Row[]
}
