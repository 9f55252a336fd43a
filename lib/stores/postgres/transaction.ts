import { StoreError } from '../../core/errors.js'
import type { CommitResult, Completion, QueryConfig, QueryResult } from '../../core/store.js'
import { BEGIN, type CommitStatements } from './commit-statements.js'
import { FENCED } from './migration.js'
import { Pipeline, type Statement } from './pipeline.js'
import { isFromServer, isFromStandby, type PostgresPool, sqlStateOf } from './pool.js'
import { ignore, PooledClient } from './pooled-client.js'
import type { Semaphore } from './semaphore.js'
import type { Sessions } from './sessions.js'

/** What all the transactions of one store share. */
export interface TransactionSettings {
  pool: PostgresPool
  semaphore: Semaphore
  sessions: Sessions
  commitStatements: CommitStatements
  /** How long a transaction may wait for its turn at the semaphore. */
  maxWaitMs: number
}

interface RunningQuery {
  sent: string | Statement[]
  answer: Promise<unknown>
  reject: (error: unknown) => void
}

export type CommitMode = 'optimistic' | 'careful'

const ALREADY_FAILED = '25P02'

export function refusalFor (error: unknown): CommitResult {
  const { code } = Object(error) as { code?: string }
  return code === FENCED ? { kind: 'fenced' } : { kind: 'refused', aborted: code === ALREADY_FAILED, error }
}

/** One Postgres transaction on one of the app's connections. It may hold the writes of one request or of several. */
export class PostgresTransaction {
  readonly #settings: TransactionSettings
  readonly #running = new Set<RunningQuery>()
  #opening: Promise<void> | null = null
  #connection: PooledClient | null = null
  #pipeline!: Pipeline
  #leaveSemaphore: (() => void) | null = null
  #onStandby = false
  /** Resolves to whether the server confirmed the end. */
  #ended: Promise<boolean> | null = null

  constructor (settings: TransactionSettings) {
    this.#settings = settings
  }

  /** Takes a connection and begins, which `query` and `run` need. If this process freezes, `maxIdleMs` frees the locks. */
  begin (maxIdleMs: number): void {
    this.#opening ??= this.#begin(`BEGIN; SET LOCAL idle_in_transaction_session_timeout = ${maxIdleMs}`)
  }

  async query<Row> (text: string, query: string | QueryConfig, values?: readonly unknown[]): Promise<QueryResult<Row>> {
    await this.#opening
    return this.#send(text, () => this.#connection!.client.query<Row>(query, values))
  }

  async run (writes: Statement[]): Promise<void> {
    await this.#opening
    return this.#sendAll(writes)
  }

  /**
   * Sends the writes, the answers and the COMMIT in one round trip, with the BEGIN if the transaction has not begun.
   * It rejects when the outcome is not known.
   *
   * An `optimistic` commit is faster, and is for a transaction that can be sent again. It assumes that the writes do
   * not change the role.
   */
  async commit (writes: Statement[], completions: Completion[], mode: CommitMode): Promise<CommitResult> {
    const isOptimistic = mode === 'optimistic'
    const begin = this.#opening === null ? [BEGIN] : []
    await (this.#opening ??= this.#connect())
    const end = this.#settings.commitStatements(completions, isOptimistic ? null : this.#pipeline.role)
    try {
      await this.#sendAll(begin.concat(writes, end))
    } catch (error) {
      // Postgres reports a wrong number of values with the SQLSTATE of a broken connection. If it still takes a
      // ROLLBACK after its error, that error was a refusal too.
      const isRefusal = sqlStateOf(error) !== undefined || (isFromServer(error) && await this.rollback())
      if (isRefusal) return refusalFor(error)
      throw error
    }
    if (this.#ended === null) this.#release()
    this.#ended ??= Promise.resolve(true)
    return { kind: 'committed' }
  }

  /** It never rejects, and resolves to whether the server confirmed the end of the transaction. */
  rollback (): Promise<boolean> {
    return (this.#ended ??= this.#rollBack())
  }

  async #connect (): Promise<void> {
    const { pool, sessions: { deadlines } } = this.#settings
    this.#assertOpen()
    await this.#waitForTurn()
    this.#assertOpen()
    const connection = await PooledClient.acquire(pool, deadlines)
    try {
      this.#pipeline = Pipeline.of(connection.client) ?? await deadlines.limit(() => Pipeline.create(connection))
    } catch (error) {
      connection.destroy()
      throw error
    }
    if (this.#ended !== null) connection.release()
    this.#assertOpen()
    this.#connection = connection
  }

  async #begin (text: string): Promise<void> {
    await this.#connect()
    this.#assertOpen()
    const { client, destroy } = this.#connection!
    const stream = client.pipeline === true ? client.connection.stream : undefined
    // A pipelined client sends the first query without waiting for BEGIN. Corking puts both in one packet.
    stream?.cork?.()
    process.nextTick(() => stream?.uncork?.())
    const begun = this.#settings.sessions.deadlines.limit(() => this.#send(text, () => client.query(text)))
    begun.catch(destroy)
    if (stream === undefined) await begun
  }

  #waitForTurn (): Promise<void> {
    const { semaphore, maxWaitMs } = this.#settings
    return new Promise((resolve, reject) => {
      const timer = setTimeout(() => {
        reject(new StoreError(`no connection for a transaction was free within ${maxWaitMs} ms`, false))
        this.#release()
      }, maxWaitMs)
      const stopWaiting = (): void => {
        clearTimeout(timer)
        resolve()
      }
      const leave = semaphore.acquire(stopWaiting)
      this.#leaveSemaphore = () => {
        leave()
        // After a rollback, a query that was still waiting goes on and finds that the transaction has ended.
        stopWaiting()
      }
    })
  }

  #sendAll (statements: Statement[]): Promise<void> {
    return this.#send(statements, () => this.#pipeline.send(this.#connection!, statements))
  }

  #send<Result> (sent: RunningQuery['sent'], start: () => Promise<Result>): Promise<Result> {
    // After a rollback, the connection may already belong to another request.
    this.#assertOpen()
    return new Promise((resolve, reject) => {
      const answer = start()
      const query = { sent, answer, reject }
      this.#running.add(query)
      answer.then(result => {
        this.#running.delete(query)
        resolve(result)
      }, error => {
        this.#running.delete(query)
        this.#onStandby ||= isFromStandby(error)
        reject(error)
      })
    })
  }

  async #rollBack (): Promise<boolean> {
    const connection = this.#connection
    if (connection === null) {
      this.#release()
      return false
    }
    if (this.#running.size > 0 || this.#onStandby) {
      // ROLLBACK would wait behind a statement that is stuck, so callers do not wait for the connection to close.
      for (const { reject } of this.#running) {
        reject(new StoreError('the transaction ended while a statement was running', true))
      }
      this.#closeWhenIdle(connection)
      return false
    }
    const { deadlines } = this.#settings.sessions
    const result = await deadlines.limit(() => connection.client.query('ROLLBACK')).catch(connection.destroy)
    this.#release()
    return result !== undefined
  }

  /** Closing the connection rolls the transaction back. Until its backend is idle, it keeps its place in the pool. */
  async #closeWhenIdle (connection: PooledClient): Promise<void> {
    for (const { sent, answer } of this.#running) {
      const texts = typeof sent === 'string' ? sent : sent.map(({ text }) => text)
      this.#settings.sessions.monitor.watch(connection, texts, answer)
      await answer.catch(ignore)
    }
    connection.destroy()
    this.#release()
  }

  #release (): void {
    this.#connection?.release()
    this.#leaveSemaphore?.()
    this.#leaveSemaphore = null
  }

  #assertOpen (): void {
    if (this.#ended !== null) throw new StoreError('the transaction has ended', false)
  }
}
