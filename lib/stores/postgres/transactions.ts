import { MAX_TIMER_MS } from '../../core/check-options.js'
import type { StoreTransaction, TransactionOptions } from '../../core/store.js'
import { commitStatementsFor, limitWaits } from './commit-statements.js'
import type { Names } from './names.js'
import { wireValueConverter } from './pipeline.js'
import { type PostgresPool, queryClassOf } from './pool.js'
import { type RequestSettings, RequestTransaction } from './request-transaction.js'
import { Semaphore } from './semaphore.js'
import type { Sessions } from './sessions.js'
import { SharedCommits } from './shared-commits.js'

const semaphores = new WeakMap<PostgresPool, Semaphore>()

/**
 * Keeps one of a pool's connections free of transactions, however many stores use the pool. Otherwise handlers that
 * hold a transaction and also query the pool could take every connection, and wait for each other for ever.
 */
function semaphoreOf (pool: PostgresPool): Semaphore {
  const semaphore = semaphores.get(pool) ?? new Semaphore(Math.max(1, pool.options.max - 1))
  semaphores.set(pool, semaphore)
  return semaphore
}

/** Begins the transactions of one store, on the app's pool. */
export class Transactions {
  readonly #settings: RequestSettings
  readonly #sharedCommits: SharedCommits

  constructor (pool: PostgresPool, sessions: Sessions, names: Names, maxWaitMs: number) {
    // We stop waiting for a commit after `timeoutMs`. Postgres must then give up too, or each retry would add a backend.
    const limitMs = Math.min(Math.ceil(sessions.timeoutMs * 1.25), MAX_TIMER_MS)
    this.#settings = {
      pool,
      semaphore: semaphoreOf(pool),
      sessions,
      commitStatements: commitStatementsFor(names),
      toWireValue: wireValueConverter(queryClassOf(pool)),
      writeLimit: limitWaits(limitMs, limitMs),
      maxWaitMs
    }
    this.#sharedCommits = new SharedCommits(this.#settings)
  }

  /** Whether so many transactions are waiting for a connection that a new one would wait a while. */
  get areQueuing (): boolean {
    return this.#settings.semaphore.isCrowded
  }

  begin (maxIdleMs: number, options?: TransactionOptions): StoreTransaction {
    return new RequestTransaction(this.#settings, maxIdleMs, options?.shareCommits === true ? this.#sharedCommits : null)
  }
}
