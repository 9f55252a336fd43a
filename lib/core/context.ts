import { callbackify } from 'node:util'
import type { Attempt } from './attempt.js'
import { Misuse } from './errors.js'
import type { StepFunction } from './steps.js'
import type { QueryCallback, QueryConfig, QueryResult, StoreTransaction, Transaction } from './store.js'

/** What a handler gets as `request.idempotency`. */
export interface IdempotencyContext {
  readonly key: string
  /**
   * A UUID that every attempt at the same request shares, on any instance. If the store loses the record, a
   * request that is equal after validation gets the same one again.
   */
  readonly operationId: string
  /** True when an earlier attempt was abandoned. */
  readonly recovered: boolean
  /** Aborts when this attempt no longer owns the key. */
  readonly signal: AbortSignal
  /** The route's transaction. On a route that is not transactional, its queries reject. */
  readonly tx: Transaction
  /** Calls another system once, and gives later attempts the recorded JSON result. */
  readonly step: <Result>(name: string, call: StepFunction<Result>) => Promise<Result>
  /** Declares that nothing has happened: `tx` rolls back, the answer is not stored, and the key is freed. */
  readonly release: () => void
}

// V8 moves object literals, and function literals that are assigned to properties, to the old heap. There they would keep
// their request alive, so this is a class with bound functions.
class AttemptTransaction implements Transaction {
  readonly query: Transaction['query']
  readonly defer: Transaction['defer']

  constructor (attempt: Attempt) {
    this.query = queryOrCallBack.bind(null, attempt) as Transaction['query']
    this.defer = defer.bind(null, attempt)
  }
}

function defer (attempt: Attempt, text: string, values?: readonly unknown[]): void {
  const transaction = transactionOf(attempt)
  if (transaction.defer === undefined) {
    throw new Misuse('tx.defer needs a store whose transactions have it, such as the Postgres store')
  }
  transaction.defer(text, values)
}

// As in pg, a callback may follow the query or its values, or be a member of the query.
function queryOrCallBack (attempt: Attempt, query: string | QueryConfig, values?: unknown, callback?: unknown): unknown {
  const config = typeof query === 'string' ? undefined : query as { callback?: unknown } | undefined
  const done = (typeof values === 'function' ? values : callback ?? config?.callback) as QueryCallback<unknown> | undefined
  if (done === undefined) return runQuery(attempt, query, values)
  const withoutCallback = config === undefined ? query : { ...config, callback: undefined } as unknown as QueryConfig
  return callbackify(runQuery)(attempt, withoutCallback, done === values ? undefined : values, done)
}

async function runQuery (attempt: Attempt, query: string | QueryConfig, values: unknown): Promise<QueryResult<unknown>> {
  return transactionOf(attempt).query(query, values as unknown[] | undefined)
}

function transactionOf (attempt: Attempt): StoreTransaction {
  if (attempt.operation.policy.transactional) return attempt.transaction
  throw new Misuse('tx needs "transactional": set config.idempotency.transactional on the route, or pass it to run')
}

/** The part of an attempt that its handler may use. The members are made on first use, and can be destructured. */
export class AttemptContext implements IdempotencyContext {
  readonly key: string
  readonly #attempt: Attempt
  #tx: Transaction | null = null

  constructor (attempt: Attempt) {
    this.key = attempt.operation.key
    this.#attempt = attempt
  }

  get operationId (): string { return this.#attempt.operationId }
  get recovered (): boolean { return this.#attempt.recovered }
  get signal (): AbortSignal { return this.#attempt.signal }
  get tx (): Transaction { return (this.#tx ??= new AttemptTransaction(this.#attempt)) }
  get step (): IdempotencyContext['step'] { return (name, call) => this.#attempt.step(name, call) }
  get release (): IdempotencyContext['release'] { return () => this.#attempt.release() }

  toJSON (): object {
    return { key: this.key, operationId: this.operationId, recovered: this.recovered }
  }
}
