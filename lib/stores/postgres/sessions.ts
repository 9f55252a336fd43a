import { Deadlines } from '../../core/deadlines.js'
import { StoreError } from '../../core/errors.js'
import type { QueryConfig, StoreContext } from '../../core/store.js'
import { LOCK_TIMEOUT } from './batch-query.js'
import { isFromStandby, type PostgresClient, type PostgresPool, sqlStateOf } from './pool.js'
import { PooledClient } from './pooled-client.js'
import { StallMonitor } from './stall-monitor.js'

/** Postgres refused a statement, so the statement changed nothing. */
export class StatementError extends StoreError {
  constructor (message: string, readonly sqlState: string) {
    super(message, false)
  }
}

// Plans are cached, and one that is made while the table is empty must still use the index once the table is large.
// At a stricter isolation level, the store's statements could make the app's SERIALIZABLE transactions fail.
const SESSION_SETTINGS = `SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off;
  SET enable_mergejoin = off; SET plan_cache_mode = force_generic_plan; SET jit = off; SET lock_timeout = '${LOCK_TIMEOUT}';
  SET default_transaction_isolation = 'read committed'`

/** Runs the store's statements on a pool, each in a transaction of its own. */
export class Sessions {
  readonly timeoutMs: number
  readonly deadlines: Deadlines
  readonly monitor: StallMonitor
  readonly #pool: PostgresPool
  readonly #configured = new WeakSet<PostgresClient>()
  #prepared = false

  constructor (pool: PostgresPool, monitorPool: PostgresPool | null, context: StoreContext) {
    this.#pool = pool
    this.timeoutMs = context.timeoutMs
    this.deadlines = new Deadlines(context.timeoutMs)
    this.monitor = new StallMonitor(monitorPool, this.deadlines, context)
  }

  /** Whether statements may be prepared, which saves Postgres planning them again. */
  get prepared (): boolean {
    return this.#prepared
  }

  /**
   * Turns on prepared statements and session settings, for a pool that is the store's own. Behind a pooler we can
   * use neither.
   */
  async prepareUnlessPooled (): Promise<void> {
    const connection = await PooledClient.acquire(this.#pool, this.deadlines)
    this.#prepared = await this.deadlines.limit(() => connection.isDirect(), connection.destroy)
      .finally(() => connection.release())
  }

  /**
   * The query's columns must be text, or bytes that are UTF-8. The promise stays pending for as long as Postgres
   * is running the statement, so that the caller learns of a write that lands late.
   */
  async rows<Row extends Array<string | null>> (query: QueryConfig): Promise<Row[]> {
    const connection = await PooledClient.acquire(this.#pool, this.deadlines)
    const { client } = connection
    try {
      if (this.#prepared && !this.#configured.has(client)) {
        await this.deadlines.limit(() => client.query(SESSION_SETTINGS))
        this.#configured.add(client)
      }
      const answer = connection.rows<Row>(query)
      this.monitor.watch(connection, query.text, answer)
      return await answer
    } catch (error) {
      const sqlState = sqlStateOf(error)
      if (sqlState === undefined || isFromStandby(error)) connection.destroy()
      throw sqlState === undefined ? StoreError.from(error) : new StatementError((error as Error).message, sqlState)
    } finally {
      connection.release()
    }
  }

  close (): void {
    this.monitor.close()
    this.deadlines.close()
  }
}
