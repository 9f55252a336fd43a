import { DatabaseError, type QueryResultRow } from 'pg'
import { Problem } from '../problems.js'

/** A pool, or a request's transaction. */
export interface Queryable {
  query (text: string, values: unknown[]): Promise<{ rows: QueryResultRow[] }>
}

/** SQLSTATEs that pass: connection lost, read-only, deadlock, out of resources, lock or statement timeout, shutdown. */
const TRANSIENT = /^(08|25006|40|53|55P03|57)/

/** Runs a statement. An outage becomes a 503; what the database itself refuses is thrown as it is. */
export async function query<Row> (db: Queryable, text: string, values: unknown[]): Promise<Row[]> {
  try {
    return (await db.query(text, values)).rows as Row[]
  } catch (cause) {
    if (cause instanceof DatabaseError && !TRANSIENT.test(cause.code ?? '')) throw cause
    throw new Problem(503, 'database_unavailable', 'The database is unavailable. Send the request again, with the same Idempotency-Key if it had one.', { cause })
  }
}
