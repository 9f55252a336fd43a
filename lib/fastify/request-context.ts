import type { Attempt } from '../core/attempt.js'
import { Misuse } from '../core/errors.js'
import type { Transaction } from '../core/store.js'
import type { IdempotencyContext } from './types.js'

const NO_TRANSACTION: Transaction = {
  query: () => Promise.reject(new Misuse('request.idempotency.tx needs a route with config.idempotency.transactional'))
}

// A class, because V8 would learn to allocate a literal among long-lived objects, where it would keep its request alive.
class AttemptTransaction implements Transaction {
  readonly query: Transaction['query']

  constructor (attempt: Attempt) {
    this.query = (query, values) => attempt.query(query, values)
  }
}

/** `request.idempotency`: the part of an attempt that its handler may use. Members are made on first use. */
export class RequestContext implements IdempotencyContext {
  readonly key: string
  readonly #attempt: Attempt
  #tx: Transaction | null

  constructor (key: string, attempt: Attempt, transactional: boolean) {
    this.key = key
    this.#attempt = attempt
    this.#tx = transactional ? null : NO_TRANSACTION
  }

  get operationId (): string { return this.#attempt.operationId }
  get recovered (): boolean { return this.#attempt.recovered }
  get signal (): AbortSignal { return this.#attempt.signal }
  get tx (): Transaction { return (this.#tx ??= new AttemptTransaction(this.#attempt)) }
  get step (): IdempotencyContext['step'] { return (name, call) => this.#attempt.step(name, call) }

  toJSON (): object {
    return { key: this.key, operationId: this.operationId, recovered: this.recovered }
  }
}
