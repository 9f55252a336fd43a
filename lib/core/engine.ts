import { setTimeout as sleep } from 'node:timers/promises'
import { Attempt, type AttemptHost, type Inheritance } from './attempt.js'
import { Backlog } from './backlog.js'
import { StoreError } from './errors.js'
import { giveUp, type Parting } from './give-up.js'
import { tokenSource } from './identity.js'
import { parseJournal } from './journal.js'
import type { Operation } from './operation.js'
import { mismatchOf, refuse, replayOf, stateOf, type UnfinishedState, type Verdict } from './record.js'
import { Roster } from './roster.js'
import type { Claim, IdempotencyStore, StoredRecord, StoreTransaction, UnfinishedRecord } from './store.js'
import { TimedStore } from './timed-store.js'
import { Waiters } from './waiters.js'

// A record that keeps changing hands is in progress by any measure.
const MAX_CLAIMS_WITHOUT_WAITING = 5
// How long a claim that was sent, and never answered, is expected to stay on its way.
const LATE_CLAIM_WINDOW_MS = 60_000
const CLOSE_GRACE_MS = 10_000
const CLOSE_POLL_MS = 10

export type Admission = Verdict | { kind: 'run', attempt: Attempt }

/** Decides, for each request, whether its handler runs. */
export class Engine implements AttemptHost {
  readonly store: TimedStore
  readonly backlog = new Backlog()
  readonly newToken = tokenSource()
  readonly #untimedStore: IdempotencyStore
  readonly #waiters: Waiters
  readonly #attempts = new Roster<Attempt>()
  #admitting = 0

  constructor (store: IdempotencyStore, timeoutMs: number) {
    this.#untimedStore = store
    this.store = new TimedStore(store, timeoutMs)
    this.#waiters = new Waiters(this.store)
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
        throw this.#withdraw(claim, 'forget', error)
      }
      if (record === null) return this.#start(operation, claim, null)
      if (record.finished) return this.#answerFrom(record, operation)
      return await this.#contend(operation, claim, record)
    } catch (error) {
      operation.report('store_error', StoreError.from(error))
      return refuse('storeUnavailable')
    } finally {
      this.#admitting--
    }
  }

  begin (maxIdleMs: number): StoreTransaction {
    return this.#untimedStore.begin!(maxIdleMs)
  }

  onAttemptEnd (attempt: Attempt): void {
    this.#attempts.delete(attempt)
    this.#waiters.poke(attempt.claim.id)
  }

  /** A lapsed lease does not make an owner dead when it is at work in this very process. */
  isAliveHere (token: string): boolean {
    for (const attempt of this.#attempts.members) if (attempt.claim.token === token) return attempt.isAlive
    return false
  }

  /** Gives running handlers and owed writes a bounded time to finish. */
  async close (): Promise<void> {
    const deadlineMs = performance.now() + CLOSE_GRACE_MS
    while ((this.#admitting > 0 || this.#attempts.members.length > 0 || this.backlog.owesAnything) && performance.now() < deadlineMs) {
      await sleep(CLOSE_POLL_MS)
    }
    this.#waiters.close()
    await this.backlog.close()
    for (const attempt of [...this.#attempts.members]) attempt.lose('the app closed')
    this.store.close()
  }

  #start (operation: Operation, claim: Claim, inheritance: Inheritance | null): Admission {
    const attempt = new Attempt(this, operation, claim, inheritance)
    this.#attempts.add(attempt)
    if (attempt.recovered) operation.report('recovered')
    return { kind: 'run', attempt }
  }

  /** For a record that is finished, or is another request's. */
  #answerFrom (record: StoredRecord, operation: Operation): Verdict {
    return record.finished && record.fingerprint === operation.fingerprint ? replayOf(record) : mismatchOf(record, operation.fingerprint)
  }

  async #contend (operation: Operation, claim: Claim, found: UnfinishedRecord): Promise<Admission> {
    const { policy } = operation
    let record: StoredRecord | null = found
    // What this request would leave behind, were it to turn out to own the record without knowing.
    let parting: Parting = 'forget'
    let waited = false

    try {
      for (let claimsLeft = MAX_CLAIMS_WITHOUT_WAITING; claimsLeft > 0; claimsLeft--) {
        if (record === null) return this.#start(operation, claim, parting === 'abandon' ? { recovered: true, steps: new Map() } : null)
        if (record.finished) return this.#answerFrom(record, operation)
        // Taken over just now, or a driver sent the claim twice.
        if (record.token === claim.token) {
          return this.#start(operation, claim, { recovered: parting === 'abandon', steps: parseJournal(record.journal).steps })
        }

        if (claimsLeft === MAX_CLAIMS_WITHOUT_WAITING && this.backlog.owes(record.token)) {
          await this.backlog.send(record.token)
        } else if (record.fingerprint !== claim.fingerprint) {
          return this.#answerFrom(record, operation)
        } else {
          const state: UnfinishedState = record.lapsed && (this.isAliveHere(record.token) || this.backlog.owes(record.token)) ? 'running' : stateOf(record)
          if (state === 'running') {
            parting = 'forget'
            const wake = await this.#waiters.wait(operation, operation.startedAtMs + policy.waitMs - performance.now())
            if (wake.kind === 'gaveUp') break
            waited = true
            if (wake.kind === 'failed') throw wake.error
            if (wake.record?.finished === true) return this.#answerFrom(wake.record, operation)
            claimsLeft = MAX_CLAIMS_WITHOUT_WAITING + 1
          } else if (state === 'abandoned' && policy.onAbandoned === 'refuse') {
            return refuse('outcomeUnknown')
          } else {
            parting = state === 'abandoned' ? 'abandon' : 'release'
            await this.#owning(claim, parting, this.store.takeOver({ ...claim, previousToken: record.token }))
          }
        }
        // Whatever this returns must be looked at: it may have made this request the owner.
        record = await this.#owning(claim, parting, this.store.claim(claim), parting !== 'forget')
        if (claimsLeft === 1 && (record === null || record.finished || record.token === claim.token)) claimsLeft++
      }
      return refuse('inProgress')
    } finally {
      if (waited) operation.report('waited')
    }
  }

  async #owning<Result> (claim: Claim, parting: Parting, call: Promise<Result>, mayOwnAlready: boolean = false): Promise<Result> {
    try {
      return await call
    } catch (error) {
      throw this.#withdraw(claim, parting, error, mayOwnAlready)
    }
  }

  /** A claim that failed may still have landed, or land later, with no handler behind it. */
  #withdraw (claim: Claim, parting: Parting, error: unknown, mayOwnAlready: boolean = false): StoreError {
    const failure = StoreError.from(error)
    if (!failure.mayHaveApplied && !mayOwnAlready) return failure

    let watchUntilMs: number | undefined
    const write = {
      bytes: 0,
      giveUpAfterMs: claim.leaseMs + claim.ttlMs,
      precaution: true,
      send: async (): Promise<boolean> => {
        if (await giveUp(this.store, claim, parting)) return true
        watchUntilMs ??= performance.now() + LATE_CLAIM_WINDOW_MS
        return performance.now() > watchUntilMs
      }
    }
    this.backlog.add(claim.token, write)
    this.backlog.send(claim.token)
    return failure
  }
}
