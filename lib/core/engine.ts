import { setTimeout as sleep } from 'node:timers/promises'
import { Attempt, type AttemptHost, type Inheritance } from './attempt.js'
import { Backlog } from './backlog.js'
import { Contest, type ContestHost } from './contest.js'
import { StoreError } from './errors.js'
import { tokenSource } from './identity.js'
import type { Operation } from './operation.js'
import { refuse, stateOf, type UnfinishedState, type Verdict, verdictOf } from './record.js'
import { Roster } from './roster.js'
import type { Claim, IdempotencyStore, StoredRecord, StoreTransaction, UnfinishedRecord } from './store.js'
import { TimedStore } from './timed-store.js'
import { Waiters } from './waiters.js'
import { withdraw } from './withdraw.js'

const CLOSE_GRACE_MS = 10_000
const CLOSE_POLL_MS = 10

export type Admission = Verdict | { kind: 'run', attempt: Attempt }

/** Decides, for each request, whether its handler runs. */
export class Engine implements AttemptHost, ContestHost {
  readonly store: TimedStore
  readonly waiters: Waiters
  readonly backlog = new Backlog()
  readonly newToken = tokenSource()
  readonly #untimedStore: IdempotencyStore
  readonly #attempts = new Roster<Attempt>()
  #admitting = 0

  constructor (store: IdempotencyStore, timeoutMs: number) {
    this.#untimedStore = store
    this.store = new TimedStore(store, timeoutMs)
    this.waiters = new Waiters(this.store)
  }

  /** Never rejects. */
  async admit (operation: Operation): Promise<Admission> {
    const { id, fingerprint, policy: { leaseMs, ttlMs } } = operation
    const claim: Claim = { id, token: this.newToken(), fingerprint, leaseMs, ttlMs }
    this.#admitting++
    try {
      let record: StoredRecord | null
      try {
        record = await this.store.claim(claim)
      } catch (error) {
        if (StoreError.from(error).mayHaveApplied) withdraw(this, claim, 'forget')
        throw error
      }
      if (record === null) return this.start(operation, claim, null)
      if (record.finished) return verdictOf(record, fingerprint)
      return await new Contest(this, operation, claim).decide(record)
    } catch (error) {
      operation.report('store_error', StoreError.from(error))
      return refuse('storeUnavailable')
    } finally {
      this.#admitting--
    }
  }

  start (operation: Operation, claim: Claim, inheritance: Inheritance | null): Admission {
    const attempt = new Attempt(this, operation, claim, inheritance)
    this.#attempts.add(attempt)
    if (attempt.recovered) operation.report('recovered')
    return { kind: 'run', attempt }
  }

  begin (maxIdleMs: number): StoreTransaction {
    return this.#untimedStore.begin!(maxIdleMs)
  }

  onAttemptEnd (attempt: Attempt): void {
    this.#attempts.delete(attempt)
    this.waiters.poke(attempt.claim.id)
  }

  /** A lapsed lease does not make an owner dead when it is at work in this very process, or is still trying to write. */
  stateOf (record: UnfinishedRecord): UnfinishedState {
    const isOwner = (attempt: Attempt): boolean => attempt.claim.token === record.token && attempt.isAlive
    return record.lapsed && (this.backlog.owes(record.token) || this.#attempts.members.some(isOwner)) ? 'running' : stateOf(record)
  }

  /** Gives running handlers and owed writes a bounded time to finish. */
  async close (): Promise<void> {
    const deadlineMs = performance.now() + CLOSE_GRACE_MS
    while (this.#isBusy && performance.now() < deadlineMs) await sleep(CLOSE_POLL_MS)
    this.waiters.close()
    await this.backlog.close()
    for (const attempt of [...this.#attempts.members]) attempt.lose('the app closed')
    this.store.close()
  }

  get #isBusy (): boolean {
    return this.#admitting > 0 || this.#attempts.members.length > 0 || this.backlog.owesAnything
  }
}
