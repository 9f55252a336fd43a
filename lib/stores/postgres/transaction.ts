import type { Deadlines } from '../../core/deadlines.js'
import { Misuse, StoreError } from '../../core/errors.js'
import type { CommitResult, Completion, QueryConfig, QueryResult, StoreTransaction } from '../../core/store.js'
import { Loan } from './loan.js'
import { FENCED } from './migration.js'
import type { Names } from './names.js'
import { isFromStandby, type PostgresClient, type PostgresPool, sqlStateOf } from './pool.js'
import { Seats } from './seats.js'

const ALREADY_FAILED = '25P02'
// What a query builder's own transaction would send. It would commit the writes without the answer.
const ENDS_TRANSACTION = /^\s*(?:begin|start\s+transaction|commit|end|abort|prepare\s+transaction|rollback(?!\s+(?:(?:work|transaction)\s+)?to\b))\b/i

function ignore (): void {}

/** A handler's transaction, on one of the app's connections. */
export class PostgresTransaction implements StoreTransaction {
  readonly #pool: PostgresPool
  readonly #deadlines: Deadlines
  readonly #names: Names
  readonly #maxIdleMs: number
  #opening: Promise<Loan> | null = null
  #onSeated: (() => void) | null = null
  #loan: Loan | null = null
  #queriesOut = 0
  #onStandby = false
  #ended: Promise<void> | null = null

  constructor (pool: PostgresPool, deadlines: Deadlines, names: Names, maxIdleMs: number) {
    this.#pool = pool
    this.#deadlines = deadlines
    this.#names = names
    this.#maxIdleMs = maxIdleMs
  }

  async query<Row> (query: string | QueryConfig, values?: readonly unknown[]): Promise<QueryResult<Row>> {
    if (ENDS_TRANSACTION.test(typeof query === 'string' ? query : query.text)) {
      throw new Misuse('tx is already a transaction, and commits with the answer. Throw to roll it back, or use a savepoint')
    }
    return this.#use(client => client.query<Row>(query, values))
  }

  async commit ({ id, token, ttlMs, answer }: Completion): Promise<CommitResult> {
    try {
      await this.#use(client => {
        // Two statements in one round trip cannot take parameters.
        const bytes = `E'\\\\x${Buffer.from(answer).toString('hex')}'`
        return client.query(`SELECT ${this.#names.commit}(${client.escapeLiteral(id)}, ${client.escapeLiteral(token)}, '${ttlMs}', ${bytes}); COMMIT`)
      })
    } catch (error) {
      const sqlState = sqlStateOf(error)
      if (sqlState === undefined) throw error
      return sqlState === FENCED ? { kind: 'fenced' } : { kind: 'refused', aborted: sqlState === ALREADY_FAILED, error }
    }
    this.#ended ??= Promise.resolve(this.#leave())
    return { kind: 'committed' }
  }

  rollback (): Promise<void> {
    return (this.#ended ??= this.#rollBack())
  }

  async #use<Result> (send: (client: PostgresClient) => Promise<Result>): Promise<Result> {
    this.#assertOpen()
    this.#queriesOut++
    try {
      const { client } = await (this.#opening ??= this.#open())
      // By now the connection could be somebody else's.
      this.#assertOpen()
      return await send(client)
    } catch (error) {
      this.#onStandby ||= isFromStandby(error)
      throw error
    } finally {
      this.#queriesOut--
    }
  }

  async #open (): Promise<Loan> {
    await new Promise<void>(resolve => {
      this.#onSeated = resolve
      Seats.of(this.#pool).take(resolve)
    })
    this.#assertOpen()
    const loan = await Loan.take(this.#pool, this.#deadlines)
    if (this.#ended !== null) loan.giveBack()
    this.#assertOpen()
    this.#loan = loan

    // The timeout frees the locks of an owner that froze.
    const begin = `BEGIN; SET LOCAL idle_in_transaction_session_timeout = ${this.#maxIdleMs}`
    const stream = loan.client.pipeline === true ? loan.client.connection?.stream : undefined
    // A pipelined client sends the first query right behind it, and corked, in the same packet.
    stream?.cork()
    process.nextTick(() => stream?.uncork())
    const begun = this.#deadlines.limit(() => loan.client.query(begin))
    begun.catch(loan.destroy)
    if (stream === undefined) await begun
    return loan
  }

  async #rollBack (): Promise<void> {
    const loan = this.#loan
    // Closing the connection rolls back too, and does not wait behind a statement that is stuck.
    if (this.#queriesOut > 0 || this.#onStandby) loan?.destroy()
    else if (loan !== null) await this.#deadlines.limit(() => loan.client.query('ROLLBACK')).then(ignore, loan.destroy)
    this.#leave()
  }

  #leave (): void {
    this.#loan?.giveBack()
    if (this.#onSeated === null) return
    Seats.of(this.#pool).leave(this.#onSeated)
    // A query that was still waiting for a seat wakes, and finds the transaction ended.
    this.#onSeated()
  }

  #assertOpen (): void {
    if (this.#ended !== null) throw new StoreError('the transaction has ended', false)
  }
}
