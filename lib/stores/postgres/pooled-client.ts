import { MAX_TIMER_MS } from '../../core/check-options.js'
import type { Deadlines } from '../../core/deadlines.js'
import { StoreError } from '../../core/errors.js'
import type { QueryConfig } from '../../core/store.js'
import { isCancelledStandbyWait } from './durability.js'
import {
  connect, type Notice, type PostgresClient, type PostgresPool, type QueryClass, queryClassOf, type Submittable
} from './pool.js'

const STANDBY_WAIT_CANCELLED = 'the wait for a synchronous standby was cancelled, so a failover could lose this write'

export function ignore (): void {}

/** A connection that is checked out of a pool, and is released exactly once. */
export class PooledClient {
  #released = false
  #standbyWaitCancelled = false

  private constructor (readonly client: PostgresClient, readonly Query: QueryClass) {
    // With no listener, a lost connection would end the process. Its queries fail with the same error.
    client.on('error', ignore)
    client.on('notice', this.#onNotice)
  }

  static async acquire (pool: PostgresPool, deadlines: Deadlines): Promise<PooledClient> {
    const connecting = connect(pool, client => new PooledClient(client, queryClassOf(pool)))
    try {
      return await deadlines.limit(() => connecting, () => connecting.then(late => late.release(), ignore))
    } catch (error) {
      throw new StoreError(`no connection to Postgres: ${StoreError.from(error).message}`, false)
    }
  }

  /**
   * Runs one of the store's own queries, whose columns must be text, or bytes that are UTF-8. We take each row as
   * pg's protocol reader has decoded it. That skips the app's type parsers, and two more copies of every value.
   */
  rows<Row> ({ text, name, values }: QueryConfig): Promise<Row[]> {
    const rows: Row[] = []
    const query = new this.Query(text, values)
    query.name = name
    // In binary form, bytes arrive unescaped.
    query.binary = true
    query.handleRowDescription = query.handleCommandComplete = ignore
    query.handleDataRow = ({ fields }) => { rows.push(fields as Row) }
    return this.submit(query, rows)
  }

  /** Resolves to `result` when the query has run. It rejects if a synchronous standby did not confirm the commit. */
  submit<Result> (query: Submittable, result: Result): Promise<Result> {
    return new Promise((resolve, reject) => {
      query.callback = error => {
        if (error) reject(error)
        else if (this.#standbyWaitCancelled) reject(new StoreError(STANDBY_WAIT_CANCELLED, true))
        else resolve(result)
      }
      // pg's query_timeout gives up on a statement while its backend goes on. A query can raise it but not remove it.
      if (this.client.connectionParameters?.query_timeout) query.query_timeout = MAX_TIMER_MS
      this.client.query(query)
    })
  }

  /**
   * Whether the connection leads straight to a backend. PgBouncer may run each transaction on a different one.
   * We recognise a pooler by the process id that it gives its clients, which is not the backend's.
   */
  async isDirect (): Promise<boolean> {
    const [row] = await this.rows<[pid: string]>({ text: 'SELECT pg_backend_pid()::text' })
    return row![0] === String(this.client.processID)
  }

  release (): void {
    if (this.#released) return
    this.#released = true
    this.client.off('notice', this.#onNotice)
    this.client.release()
    this.client.off('error', ignore)
  }

  /** Closes a connection that is silent, broken, or inside a transaction. */
  readonly destroy = (): void => {
    if (this.#released) return
    this.#released = true
    // The pool alone would wait for a pipelined client's queries.
    this.client.connection.stream.destroy()
    this.client.release(true)
  }

  readonly #onNotice = (notice: Notice): void => {
    this.#standbyWaitCancelled ||= isCancelledStandbyWait(notice)
  }
}
