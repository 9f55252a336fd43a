import { DeferredWriteFailed, Misuse, StoreError } from '../../core/errors.js'
import type { CommitResult, Completion, QueryConfig, QueryResult, StoreTransaction } from '../../core/store.js'
import type { Statement } from './pipeline.js'
import { isFromServer, sqlStateOf, type WireValue } from './pool.js'
import type { SharedCommits } from './shared-commits.js'
import { controlsTransaction, isWrite } from './sql-text.js'
import { type CommitMode, PostgresTransaction, refusalFor, type TransactionSettings } from './transaction.js'

export interface RequestSettings extends TransactionSettings {
  toWireValue: (value: unknown) => WireValue
  /** The statement that goes ahead of deferred writes, to limit how long they may take. */
  writeLimit: Statement
}

// An optimistic commit fails in one of these ways if the role has changed, or the connection has lost our statements.
const MAY_PASS_WITH_CARE = /^(26|42)/
const OUT_OF_RESOURCES = /^53/

function isRefusedWith (sqlStates: RegExp, result: CommitResult): result is CommitResult & { error: unknown } {
  return result.kind === 'refused' && sqlStates.test(sqlStateOf(result.error) ?? '')
}

/** A handler's `tx`. It checks the handler's statements, keeps the deferred ones, and chooses how they commit. */
export class RequestTransaction implements StoreTransaction {
  readonly #settings: RequestSettings
  readonly #maxIdleMs: number
  readonly #sharedCommits: SharedCommits | null
  #deferred: Statement[] = []
  /** Null until the request needs a connection to itself. */
  #own: PostgresTransaction | null = null
  /** Settles when the deferred writes that went ahead of a query have run. */
  #sentAhead: Promise<void> | null = null
  /** Set once a statement has been refused or a deferred one has failed, which the handler cannot undo. */
  #refusal: CommitResult | null = null
  #hasEnded = false

  constructor (settings: RequestSettings, maxIdleMs: number, sharedCommits: SharedCommits | null) {
    this.#settings = settings
    this.#maxIdleMs = maxIdleMs
    this.#sharedCommits = sharedCommits
  }

  get hasEnded (): boolean {
    return this.#hasEnded
  }

  defer (text: string, values: readonly unknown[] = []): void {
    this.#assertOpen()
    try {
      if (typeof text !== 'string' || !isWrite(text) || !Array.isArray(values)) {
        throw new Misuse(
          'tx.defer takes the text of one INSERT, UPDATE, DELETE, MERGE or WITH statement, and an array of values'
        )
      }
      // It is not prepared, because it would then keep its parameters' types after a migration has changed a column's.
      this.#deferred.push({ text, values: values.map(this.#settings.toWireValue), prepare: false })
    } catch (error) {
      this.#refuse(error)
    }
  }

  async query<Row> (query: string | QueryConfig, values?: readonly unknown[]): Promise<QueryResult<Row>> {
    // pg accepts a prepared statement's name with no text.
    const text = typeof query === 'string' ? query : query.text ?? ''
    if (controlsTransaction(text)) {
      const advice = 'Throw to roll it back, or use a savepoint'
      this.#refuse(new Misuse(`tx is already a transaction, and commits with the answer. ${advice}`))
    }
    this.#assertOpen()
    const own = this.#own ??= new PostgresTransaction(this.#settings)
    own.begin(this.#maxIdleMs)
    if (this.#deferred.length === 0) return own.query<Row>(text, query, values)

    const writes = own.run(this.#deferred.splice(0))
    this.#sentAhead = writes.catch(error => { this.#refusal ??= refusalFor(error) })
    const [written, queried] = await Promise.allSettled([writes, own.query<Row>(text, query, values)])
    // The error is wrapped so that the handler cannot take it for its query's, as it might a unique violation.
    if (written.status === 'rejected' && isFromServer(written.reason)) {
      throw Object.assign(new DeferredWriteFailed(written.reason.message), { cause: written.reason })
    }
    if (queried.status === 'rejected') throw queried.reason
    return queried.value
  }

  async commit (completion: Completion): Promise<CommitResult> {
    const result = await this.#commit(completion)
    // A full disk is an outage and no fault of the request, so its client is told to come back.
    if (isRefusedWith(OUT_OF_RESOURCES, result)) throw StoreError.from(result.error, false)
    return result
  }

  async rollback (): Promise<void> {
    this.#hasEnded = true
    await this.#own?.rollback()
  }

  async #commit (completion: Completion): Promise<CommitResult> {
    if (this.#sentAhead !== null) await this.#sentAhead
    if (this.#refusal !== null) return this.#refusal
    const writes = this.#deferred
    if (this.#own !== null) return this.#own.commit(this.#limitedWrites(), [completion], 'careful')

    if (await this.#sharedCommits?.commit({ writes, completion, request: this })) return { kind: 'committed' }
    const result = await this.#commitAlone(completion, 'optimistic')
    if (!isRefusedWith(MAY_PASS_WITH_CARE, result)) return result
    await this.#own!.rollback()
    return this.#commitAlone(completion, 'careful')
  }

  #commitAlone (completion: Completion, mode: CommitMode): Promise<CommitResult> {
    this.#assertOpen()
    this.#own = new PostgresTransaction(this.#settings)
    return this.#own.commit(this.#limitedWrites(), [completion], mode)
  }

  #limitedWrites (): Statement[] {
    return this.#deferred.length === 0 ? [] : [this.#settings.writeLimit, ...this.#deferred]
  }

  /** The statement has not run, so a handler that swallows the error must not be able to report a success. */
  #refuse (error: unknown): never {
    this.#refusal ??= { kind: 'refused', aborted: true, error }
    throw error
  }

  #assertOpen (): void {
    if (this.#hasEnded) throw new StoreError('the transaction has ended', false)
  }
}
