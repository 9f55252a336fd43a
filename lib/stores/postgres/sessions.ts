import { Deadlines } from '../../core/deadlines.js'
import { StoreError } from '../../core/errors.js'
import type { QueryConfig } from '../../core/store.js'
import { LOCK_TIMEOUT } from './batch-query.js'
import { Loan } from './loan.js'
import { isFromStandby, type PostgresClient, type PostgresPool, sqlStateOf } from './pool.js'

export type StatementResult<Row> =
  | { kind: 'rows', rows: Row[] }
  | { kind: 'refused', sqlState: string, error: StoreError }

// A plan that is made while the table is empty must still use the index when it is not.
const SESSION_SETTINGS = `SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
  SET plan_cache_mode = force_generic_plan; SET jit = off; SET lock_timeout = '${LOCK_TIMEOUT}'`

// The app may have replaced pg's type parsers. In binary form, text and bytes both arrive as they are.
const AS_TEXT = { getTypeParser: () => String }

/** Runs the store's statements on a pool, each in a transaction of its own and within a time limit. */
export class Sessions {
  readonly timeoutMs: number
  readonly deadlines: Deadlines
  readonly #pool: PostgresPool
  readonly #configured = new WeakSet<PostgresClient>()
  #prepared = false

  constructor (pool: PostgresPool, timeoutMs: number) {
    this.#pool = pool
    this.timeoutMs = timeoutMs
    this.deadlines = new Deadlines(timeoutMs)
  }

  /** Whether statements may have names, which spares Postgres planning them again. */
  get prepared (): boolean {
    return this.#prepared
  }

  /**
   * For a pool that is the store's own. Behind a pooler a session is nobody's, so it can keep no settings
   * or statements. A pooler shows itself by giving its clients a process id that is not the backend's.
   */
  async prepareUnlessPooled (): Promise<void> {
    const loan = await Loan.take(this.#pool, this.deadlines)
    const { processID } = loan.client
    loan.giveBack()
    const [row] = await this.rows<[string]>({ text: 'SELECT pg_backend_pid()::text' })
    this.#prepared = row?.[0] === String(processID)
  }

  /** Its columns must be text, or bytes that are UTF-8. Rejects only when the connection fails. */
  async run<Row extends Array<string | null>> ({ text, name, values }: QueryConfig): Promise<StatementResult<Row>> {
    const loan = await Loan.take(this.#pool, this.deadlines)
    const { client } = loan
    try {
      if (this.#prepared && !this.#configured.has(client)) {
        await this.deadlines.limit(() => client.query(SESSION_SETTINGS))
        this.#configured.add(client)
      }
      return await this.deadlines.limit<StatementResult<Row>>(() => client.query<Row>({ text, name, values, rowMode: 'array', types: AS_TEXT, binary: true } as QueryConfig).then(
        ({ rows }) => ({ kind: 'rows', rows }),
        (error: unknown) => {
          const sqlState = sqlStateOf(error)
          if (sqlState === undefined) throw error
          if (isFromStandby(error)) loan.destroy()
          return { kind: 'refused', sqlState, error: StoreError.from(error, false) }
        }
      ))
    } catch (error) {
      loan.destroy()
      throw error
    } finally {
      loan.giveBack()
    }
  }

  async rows<Row extends Array<string | null>> (query: QueryConfig): Promise<Row[]> {
    const result = await this.run<Row>(query)
    if (result.kind === 'refused') throw result.error
    return result.rows
  }
}
