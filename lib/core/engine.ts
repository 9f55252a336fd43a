import { setTimeout as sleep } from 'node:timers/promises'
import { Attempt, type Services } from './attempt.js'
import { EncryptedStore, type Keyring } from './encryption.js'
import { StoreError } from './errors.js'
import {
  assertKnownFormat, encodeFingerprint, hasSameBytes, hasSameCaller, hasSameRequest, matches, storedCallerOf
} from './fingerprint.js'
import { tokenSource } from './identity.js'
import { IndexedSet } from './indexed-set.js'
import { parseJournal } from './journal.js'
import type { Identity, Operation } from './operation.js'
import { type Decision, mismatchOf, refuse, replayOf, stateOf, type UnfinishedState } from './record.js'
import { RetryQueue } from './retry-queue.js'
import type { Claim, FinishedRecord, IdempotencyStore, StoredRecord, UnfinishedRecord } from './store.js'
import { TimedStore } from './timed-store.js'
import { undoClaim } from './undo-claim.js'
import { Waiters } from './waiters.js'

// A record that changes hands this often while we look at it counts as in progress.
const MAX_TRIES_WITHOUT_WAITING = 5
// After this many replays in a row, as when a client sends its backlog again, the next request is likely to be one too.
const REPLAYS_BEFORE_READING_FIRST = 32
const CLOSE_RETRY_MS = 10_000
const CLOSE_POLL_MS = 10

/** Replays a finished record, or refuses a request that it does not belong to. */
function decideByAnswer (record: FinishedRecord, { fingerprint }: Operation): Decision {
  return matches(record.fingerprint, fingerprint) ? replayOf(record) : mismatchOf(record, fingerprint)
}

/** Decides, for each request, whether its handler runs. */
export class Engine implements Services {
  readonly store: TimedStore
  /** Attempts' last writes that failed, and are being retried. */
  readonly retries = new RetryQueue()
  readonly newToken = tokenSource()
  /** Once this is set, no more keys are resumed. */
  isClosing = false
  /** Once this is set, no more requests are admitted. */
  isClosed = false
  /** Failed claims are undone through a queue of their own, so that a flood of them cannot push out answers. */
  readonly #undos = new RetryQueue()
  readonly #waiters: Waiters
  readonly #attempts = new IndexedSet<Attempt>()
  /** How many claims and takeovers are in flight. `close` waits for them. */
  #admitting = 0
  /** How many requests in a row have repeated a finished request byte for byte. */
  #replaysInARow = 0

  constructor (store: IdempotencyStore, timeoutMs: number, keyring?: Keyring) {
    this.store = keyring === undefined ? new TimedStore(store, timeoutMs) : new EncryptedStore(store, timeoutMs, keyring)
    this.#waiters = new Waiters(this.store)
  }

  /**
   * Resolves to an attempt if the handler is to run, and otherwise to the client's answer. It rejects only if the
   * request cannot be fingerprinted, and it has then claimed nothing.
   */
  admit (operation: Operation): Promise<Attempt | Decision> {
    if (this.isClosed) return Promise.resolve(refuse('storeUnavailable'))
    const expectsReplay = this.#replaysInARow >= REPLAYS_BEFORE_READING_FIRST && operation.fingerprint.bytes !== ''
    return expectsReplay ? this.#readThenClaim(operation) : this.#claim(operation)
  }

  async #claim (operation: Operation): Promise<Attempt | Decision> {
    const { id, fingerprint, endpoint, unscoped } = operation
    const claim = this.#newClaim(operation, encodeFingerprint(fingerprint, endpoint.encoded))
    this.#admitting++
    try {
      const earlier = unscoped === null ? null : await this.#decideByUnscoped(unscoped, id)
      if (earlier !== null) return earlier
      const record = await this.store.claim(claim)
      const isRepeat = record?.finished && hasSameBytes(record.fingerprint, fingerprint)
      this.#replaysInARow = isRepeat ? this.#replaysInARow + 1 : 0
      if (record === null) return this.#start(operation, claim, '', false)
      return record.finished ? decideByAnswer(record, operation) : await this.#contend(operation, claim, record)
    } catch (error) {
      if (StoreError.from(error).mayHaveApplied) undoClaim(this.store, this.#undos, operation, claim, 'delete', error)
      operation.reportError(error)
      return refuse('storeUnavailable')
    } finally {
      this.#admitting--
    }
  }

  #newClaim ({ id, policy }: Operation, fingerprint: string): Claim {
    const { transactional, leaseMs, unresolvedTtlMs: ttlMs, ttlMs: answerTtlMs } = policy
    return { id, token: this.newToken(), transactional, fingerprint, leaseMs, ttlMs, answerTtlMs }
  }

  #start (operation: Operation, claim: Claim, journal: string, recovered: boolean): Attempt {
    const attempt = new Attempt(this, operation, claim, journal === '' ? null : parseJournal(journal), recovered)
    this.#attempts.add(attempt)
    if (recovered) operation.report('recovered')
    return attempt
  }

  onEnd (attempt: Attempt): void {
    this.#attempts.delete(attempt)
    this.#waiters.notify(attempt.claim.id)
  }

  // A new key and a replay end above. The rest is for runs of replays, keys with no answer, `resume` and closing.

  /** A read costs less than a claim, and needs one hash instead of three. Only a claim can let a handler run. */
  async #readThenClaim (operation: Operation): Promise<Attempt | Decision> {
    this.#admitting++
    try {
      const record = await this.store.read(operation.id)
      if (record?.finished && hasSameBytes(record.fingerprint, operation.fingerprint)) return replayOf(record)
    } catch (error) {
      operation.reportError(error)
      return refuse('storeUnavailable')
    } finally {
      this.#admitting--
    }
    this.#replaysInARow = 0
    return this.#claim(operation)
  }

  /** The claim met a record with no answer. The request waits for it, takes it over, or is refused. */
  async #contend (operation: Operation, claim: Claim, found: UnfinishedRecord): Promise<Attempt | Decision> {
    const { fingerprint, policy } = operation
    let record: StoredRecord | null = found
    let takenFrom: 'abandoned' | 'released' | null = null
    let hasWaited = false
    try {
      // The record has this request's token after a takeover, or when a driver has sent the claim twice.
      for (let tries = 1; record?.finished === false && record.token !== claim.token; tries++) {
        if (tries > MAX_TRIES_WITHOUT_WAITING) return refuse('inProgress')
        const state = this.stateOf(record)
        const pending = tries === 1 ? this.#queueOf(record.token) : undefined
        if (pending !== undefined) {
          await pending.send(record.token)
        } else if (!matches(record.fingerprint, fingerprint)) {
          return mismatchOf(record, fingerprint)
        } else if (state === 'running') {
          takenFrom = null
          const change = await this.#waiters.wait(operation)
          if (change === null) return refuse('inProgress')
          hasWaited = true
          if (change.record?.finished === true) return decideByAnswer(change.record, operation)
          tries = 0
        } else if (state === 'abandoned' && policy.onAbandoned === 'refuse') {
          return refuse('outcomeUnknown')
        } else {
          takenFrom = state
          await this.store.takeOver({ ...claim, previousToken: record.token })
        }
        record = await this.store.claim(claim)
      }
      if (record?.finished === true) return decideByAnswer(record, operation)
      // The record keeps its own fingerprint, and with it the operation id of its first attempt.
      const inherited = { ...claim, fingerprint: (record ?? claim).fingerprint }
      return this.#start(operation, inherited, record?.journal ?? '', takenFrom === 'abandoned')
    } catch (error) {
      if (takenFrom === null) throw error
      undoClaim(this.store, this.#undos, operation, claim, takenFrom === 'abandoned' ? 'abandon' : 'release', error)
      throw new StoreError(StoreError.from(error).message, false)
    } finally {
      if (hasWaited) operation.report('waited')
    }
  }

  /** A lapsed lease does not mean a dead owner if that owner is running, or retrying a write, in this process. */
  stateOf (record: UnfinishedRecord): UnfinishedState {
    const isOwner = (attempt: Attempt): boolean => attempt.claim.token === record.token && attempt.isRenewing
    const isLocal = record.lapsed && (this.#queueOf(record.token) !== undefined || this.#attempts.members.some(isOwner))
    return isLocal ? 'running' : stateOf(record)
  }

  #queueOf (token: string): RetryQueue | undefined {
    return [this.retries, this.#undos].find(queue => queue.has(token))
  }

  /** Decides for a request that began before its route had a scope. It resolves to null for any other request. */
  async #decideByUnscoped ({ id, fingerprint }: Identity, scopedId: string): Promise<Decision | null> {
    const record = await this.store.read(id)
    if (record === null) return null
    assertKnownFormat(record.fingerprint)
    if (!hasSameRequest(record.fingerprint, fingerprint) || await this.store.read(scopedId) !== null) return null
    // A record that is bound to no caller could belong to any scope, so nobody is shown its answer.
    if (storedCallerOf(record.fingerprint) === '' || !hasSameCaller(record.fingerprint, fingerprint)) {
      return refuse('otherCaller')
    }
    if (record.finished) return replayOf(record)
    return refuse(this.stateOf(record) === 'running' ? 'inProgress' : 'outcomeUnknown')
  }

  /** Takes over an abandoned record for `resume`. It resolves to null if someone else was faster. */
  async takeOver (operation: Operation, record: UnfinishedRecord): Promise<Attempt | null> {
    if (this.isClosing) return null
    const claim = this.#newClaim(operation, record.fingerprint)
    this.#admitting++
    try {
      if (!await this.store.takeOver({ ...claim, previousToken: record.token })) return null
      // The journal is read again, because until the takeover the former owner could still add to it.
      const taken = await this.store.read(claim.id)
      const isOwner = taken?.finished === false && taken.token === claim.token
      return isOwner ? this.#start(operation, claim, taken.journal, true) : null
    } catch (error) {
      undoClaim(this.store, this.#undos, operation, claim, 'abandon', error)
      throw error
    } finally {
      this.#admitting--
    }
  }

  /**
   * Waits for running handlers, each up to its `maxProcessingMs`, and then for a while for writes that are being retried.
   * The handlers that are running now may still call `run`, so requests are admitted until those have ended. Waiting
   * for a moment with no work at all could take for ever beside a busy consumer.
   */
  async close (): Promise<void> {
    this.isClosing = true
    const isAtWork = (attempt: Attempt): boolean => this.#attempts.has(attempt) && !this.retries.has(attempt.claim.token)
    const running = [...this.#attempts.members]
    while (running.some(isAtWork)) await sleep(CLOSE_POLL_MS)
    this.isClosed = true
    while (this.#admitting > 0 || this.#attempts.members.some(isAtWork)) await sleep(CLOSE_POLL_MS)
    const deadlineMs = performance.now() + CLOSE_RETRY_MS
    while (this.retries.size > 0 && performance.now() < deadlineMs) await sleep(CLOSE_POLL_MS)
    await Promise.all([this.retries.close(), this.#undos.close()])
    this.store.close()
  }
}
