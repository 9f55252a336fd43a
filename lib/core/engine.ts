import { setTimeout as sleep } from 'node:timers/promises'
import { Attempt, type Services } from './attempt.js'
import { EncryptedStore, type Keyring } from './encryption.js'
import { StoreError, StoreTimeout } from './errors.js'
import {
  assertKnownFormat, callerOf, encodeFingerprint, hasSameBytes, hasSameCaller, hasSameRequest, matches
} from './fingerprint.js'
import { tokenSource } from './identity.js'
import { IndexedSet } from './indexed-set.js'
import { parseJournal } from './journal.js'
import { type Identity, type Operation, Reporter } from './operation.js'
import type { Exit } from './outcome.js'
import { type Decision, mismatchOf, refuse, replayOf, stateOf, type UnfinishedState } from './record.js'
import { RetryQueue } from './retry-queue.js'
import type { Claim, FinishedRecord, IdempotencyStore, StoredRecord, UnfinishedRecord } from './store.js'
import { TimedStore } from './timed-store.js'
import { Waiters } from './waiters.js'

// A record that changes hands this often while we look at it counts as in progress.
const MAX_TRIES_WITHOUT_WAITING = 5
// After this many replays in a row, as when a client sends its backlog again, the next request is likely to be one too.
const REPLAYS_BEFORE_READING_FIRST = 32
const CLOSE_RETRY_MS = 10_000
const CLOSE_POLL_MS = 10

/** Decides, for each request, whether its handler runs. */
export class Engine implements Services {
  readonly store: TimedStore
  /** The last writes of attempts that the store failed. */
  readonly retries = new RetryQueue()
  readonly newToken = tokenSource()
  /** Once this is set, no more keys are resumed. */
  isClosing = false
  /** Once this is set, no more requests are admitted. */
  isClosed = false
  /** These have a queue of their own, so that a flood of failed claims cannot push out answers. */
  readonly #withdrawals = new RetryQueue()
  readonly #waiters: Waiters
  readonly #attempts = new IndexedSet<Attempt>()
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

  async #claim (operation: Operation): Promise<Attempt | Decision> {
    const { id, fingerprint, endpoint, unscoped } = operation
    const claim = this.#newClaim(operation, encodeFingerprint(fingerprint, endpoint.encoded))
    this.#admitting++
    try {
      const earlier = unscoped === null ? null : await this.#decideByUnscoped(unscoped, id)
      if (earlier !== null) return earlier
      const record = await this.store.claim(claim)
      this.#replaysInARow = record?.finished && hasSameBytes(record.fingerprint, fingerprint) ? this.#replaysInARow + 1 : 0
      if (record === null) return this.#start(operation, claim, '', false)
      return record.finished ? decideByAnswer(record, operation) : await this.#contend(operation, claim, record)
    } catch (error) {
      if (StoreError.from(error).mayHaveApplied) this.#withdraw(operation, claim, 'delete', error)
      operation.reportError(error)
      return refuse('storeUnavailable')
    } finally {
      this.#admitting--
    }
  }

  /** Takes over an abandoned record with no request at hand. It resolves to null if someone else was faster. */
  async takeOver (operation: Operation, record: UnfinishedRecord): Promise<Attempt | null> {
    if (this.isClosing) return null
    const claim = this.#newClaim(operation, record.fingerprint)
    this.#admitting++
    try {
      if (!await this.store.takeOver({ ...claim, previousToken: record.token })) return null
      // The journal is read again, because until the takeover the former owner could still add to it.
      const taken = await this.store.read(claim.id)
      return taken?.finished === false && taken.token === claim.token ? this.#start(operation, claim, taken.journal, true) : null
    } catch (error) {
      this.#withdraw(operation, claim, 'abandon', error)
      throw error
    } finally {
      this.#admitting--
    }
  }

  /** A lapsed lease does not mean a dead owner if that owner is running, or retrying a write, in this process. */
  stateOf (record: UnfinishedRecord): UnfinishedState {
    const isOwner = (attempt: Attempt): boolean => attempt.claim.token === record.token && attempt.isRenewing
    const isLocal = record.lapsed && (this.#queueOf(record.token) !== undefined || this.#attempts.members.some(isOwner))
    return isLocal ? 'running' : stateOf(record)
  }

  onEnd (attempt: Attempt): void {
    this.#attempts.delete(attempt)
    this.#waiters.notify(attempt.claim.id)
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
    await Promise.all([this.retries.close(), this.#withdrawals.close()])
    this.store.close()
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
      this.#withdraw(operation, claim, takenFrom === 'abandoned' ? 'abandon' : 'release', error)
      throw new StoreError(StoreError.from(error).message, false)
    } finally {
      if (hasWaited) operation.report('waited')
    }
  }

  /** Decides for a request that began before its route had a scope. It resolves to null for any other request. */
  async #decideByUnscoped ({ id, fingerprint }: Identity, scopedId: string): Promise<Decision | null> {
    const record = await this.store.read(id)
    if (record === null) return null
    assertKnownFormat(record.fingerprint)
    if (!hasSameRequest(record.fingerprint, fingerprint) || await this.store.read(scopedId) !== null) return null
    // A record that is bound to no caller could belong to any scope, so nobody is shown its answer.
    if (callerOf(record.fingerprint) === '' || !hasSameCaller(record.fingerprint, fingerprint)) return refuse('otherCaller')
    if (record.finished) return replayOf(record)
    return refuse(this.stateOf(record) === 'running' ? 'inProgress' : 'outcomeUnknown')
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

  /**
   * Undoes a claim or a takeover that failed. It may have landed, or may land after any delay, and its key would then
   * look abandoned though no handler ran. So we go on undoing it until that works or the key would have expired.
   */
  #withdraw (operation: Operation, claim: Claim, exit: Exit, error: unknown): void {
    // This can last for days, so it must not keep the request in memory.
    const reporter = new Reporter(operation.endpoint, operation.key, operation.log)
    /** The store has answered the call or never sent it, so it cannot land after the next withdrawal. */
    let isOver = false
    let isInDoubt = true
    this.#withdrawals.add(claim.token, {
      bytes: 0,
      giveUpAfterMs: claim.leaseMs + claim.ttlMs,
      send: async () => {
        isInDoubt = true
        const isLastTry = isOver
        const isDone = await this.store.leave(claim, exit) || isLastTry
        isInDoubt = false
        return isDone
      },
      onEnd: dropCause => { if (dropCause !== null && isInDoubt) reporter.reportError(dropCause, 'dropped') }
    })
    const send = (): Promise<void> => this.#withdrawals.send(claim.token)
    send()
    if (!(error instanceof StoreTimeout)) return
    // The store may still be working on the call. When it ends, we try again at once, after any try that is in flight.
    error.call
      .then(() => { isOver = true }, (late: unknown) => { isOver = !StoreError.from(late).mayHaveApplied })
      .then(send).then(send)
  }

  #queueOf (token: string): RetryQueue | undefined {
    return [this.retries, this.#withdrawals].find(queue => queue.has(token))
  }
}

function decideByAnswer (record: FinishedRecord, { fingerprint }: Operation): Decision {
  return matches(record.fingerprint, fingerprint) ? replayOf(record) : mismatchOf(record, fingerprint)
}
