import { UNKEPT_ANSWER } from './answer.js'
import { Misuse, OwnershipLost } from './errors.js'
import { matches, operationIdOf, originOf } from './fingerprint.js'
import { stepKeyOf } from './identity.js'
import type { Indexed } from './indexed-set.js'
import { type Journal, stopLine } from './journal.js'
import { LeaseRenewer, LOST } from './lease-renewer.js'
import type { Operation } from './operation.js'
import { actionFor, type Exit, type History, isExit, type Outcome } from './outcome.js'
import { type Decision, refuse, replayOf } from './record.js'
import type { RetryQueue } from './retry-queue.js'
import { SavedRequest } from './saved-request.js'
import { type StepFunction, Steps } from './steps.js'
import type { Claim, Completion, StoredRecord, StoreTransaction } from './store.js'
import type { TimedStore } from './timed-store.js'

/** What the attempts of one engine share. */
export interface Services {
  readonly store: TimedStore
  readonly retries: RetryQueue
  /** Called when an attempt has finished writing, or has lost its key. It may be called twice. */
  readonly onEnd: (attempt: Attempt) => void
}

/** One run of a handler that owns its key: it keeps the lease, records steps, and makes the last write. */
export class Attempt implements History, Indexed {
  index = -1
  wasReleased = false
  hasBegunStep: boolean
  /** Called when the lease is lost. It is cheaper than `signal`, which most attempts never make. */
  onLost: (() => void) | null = null
  readonly operation: Operation
  readonly claim: Claim
  readonly recovered: boolean
  /** What earlier attempts at the same request have recorded, if anything. */
  readonly journal: Journal | null
  readonly #services: Services
  readonly #store: TimedStore
  readonly #renewer: LeaseRenewer
  /** `rolledBack`: the handler may still run, but `tx` is closed. `ending`: the last write has begun. */
  #state: 'running' | 'rolledBack' | 'ending' = 'running'
  #statusCode: number | undefined
  #lostBecause: Error | null = null
  // These are made on first use, because most handlers need none of them.
  #steps: Steps | null = null
  #savedRequest: SavedRequest | null = null
  #transaction: StoreTransaction | null = null
  #controller: AbortController | null = null
  #operationId: string | null = null

  constructor (services: Services, operation: Operation, claim: Claim, journal: Journal | null, recovered: boolean) {
    this.operation = operation
    this.claim = claim
    this.recovered = recovered
    this.journal = journal
    this.hasBegunStep = journal !== null
    this.#services = services
    this.#store = services.store
    if (journal !== null) this.#steps = this.#newSteps(journal.steps)
    this.#renewer = new LeaseRenewer(services.store, claim, operation, cause => this.lose(cause))
  }

  /** Whether `end` would store an answer for this outcome. */
  stores (outcome: Outcome): boolean {
    return !isExit(actionFor(outcome, this.operation.policy, this))
  }

  /**
   * Makes the attempt's last write, as the table in outcome.ts says. It never rejects. It resolves to null if the
   * handler's answer may go to the client, and otherwise to what the client gets instead.
   */
  end (outcome: Outcome, statusCode?: number, answer: string = UNKEPT_ANSWER): Promise<Decision | null> {
    const wasRolledBack = this.#state === 'rolledBack'
    this.#state = 'ending'
    this.#statusCode = statusCode
    const action = actionFor(outcome, this.operation.policy, this)
    if (isExit(action)) {
      // A refusal tells the client that nothing will happen. But until the store has recorded it, `resume` may still
      // finish the request, so the client then gets 503 instead.
      const needsConfirming = (): boolean => this.isResumable && this.#isRefusal(outcome)
      return this.#leave(outcome).then(isConfirmed =>
        !isConfirmed && needsConfirming() ? refuse('storeUnavailable') : null)
    }

    const { id, token, fingerprint } = this.claim
    const completion: Completion = { id, token, fingerprint, answer, ttlMs: this.operation.policy.ttlMs }
    if (this.#transaction === null) return this.#save(completion)
    if (action === 'store') return this.#saveWithoutWrites(completion)
    if (wasRolledBack) return this.#resolveCommit(completion, refuse('inProgress'))
    return this.#commit(this.#transaction, completion)
  }

  /** Stores the answer. If the store fails, the client still gets the answer, and the write is retried. */
  async #save (completion: Completion): Promise<Decision | null> {
    try {
      let decision: Decision | null = null
      if (await this.#store.complete(completion)) this.#savedRequest?.onAnswer()
      else decision = await this.#saveAsFormerOwner(completion)
      this.#finish()
      if (decision !== null) return decision
    } catch (error) {
      this.operation.reportError(error)
      this.#saveLater(completion)
    }
    this.operation.report('executed', this.#statusCode)
    return null
  }

  #finish (): void {
    this.#renewer.stop()
    this.#services.onEnd(this)
  }

  // An ordinary request ends above. These are the members behind `request.idempotency`.

  get operationId (): string {
    return (this.#operationId ??= operationIdOf(this.claim.id, this.claim.fingerprint))
  }

  get signal (): AbortSignal {
    this.#controller ??= new AbortController()
    if (this.#lostBecause !== null) this.#controller.abort(this.#lostBecause)
    return this.#controller.signal
  }

  /** The transaction for the handler's next statement. It throws once the handler may no longer write. */
  get transaction (): StoreTransaction {
    // A refused statement also needs a transaction, so that a handler which swallows the error cannot report a success.
    if (this.#state !== 'ending') this.#transaction ??= this.#store.begin(this.operation.policy)
    if (this.#state === 'running') return this.#transaction!
    throw this.#lostBecause ?? new Misuse(`tx was used after ${this.#whatEndedIt}, when the transaction had ended`)
  }

  async step<Result> (name: string, call: StepFunction<Result>): Promise<Result> {
    if (typeof name !== 'string' || name === '' || typeof call !== 'function') {
      throw new Misuse('step(name, fn) takes a name that is not empty, and a function')
    }
    if (this.#state === 'ending' || this.wasReleased) {
      throw new Misuse(`step "${name}" was started after ${this.#whatEndedIt}, when it could no longer be recorded`)
    }
    this.#steps ??= this.#newSteps(new Map())
    // Skipping a recorded step makes the key resumable too, because this attempt carries on the work that it began.
    if (this.journal?.steps.has(name) === true && !this.isResumable) await this.#saveRequest()
    return this.#steps.run(name, async record => {
      if (this.#savedRequest !== null) await this.#saveRequest()
      this.signal.throwIfAborted()
      this.hasBegunStep = true
      return call({ key: stepKeyOf(this.operationId, name), signal: this.signal, record })
    })
  }

  #newSteps (recorded: Map<string, string>): Steps {
    return new Steps(this.#store, this.claim, this.operation, recorded, () => this.lose(LOST.refused))
  }

  /** The handler declares that nothing has happened. The key is freed when the handler ends. */
  release (): void {
    if (this.wasReleased) return
    if (this.#state === 'ending') throw new Misuse('release() was called after the answer. Call it before you answer')
    this.wasReleased = true
    this.rollBack()
  }

  get #whatEndedIt (): string {
    return this.wasReleased ? 'release()' : 'the answer'
  }

  get isResumable (): boolean {
    // In a rolling deploy, this instance may lack the `resume` with which another one saved the request.
    return (this.#savedRequest ?? this.journal)?.isResumable === true
  }

  /** Keeps an encoded request, which is saved before the first step so that the route of this name can resume it. */
  keepResumable (route: string, request: string): void {
    // A record of format 1 does not say when it began, so we could not tell when to stop resuming it.
    if (originOf(this.claim.fingerprint) === null) return
    this.#savedRequest = new SavedRequest(this.#store, this.claim, route, request, this.journal)
  }

  async #saveRequest (): Promise<void> {
    if (await this.#savedRequest?.save() === false) this.lose(LOST.refused)
  }

  // The last write of a handler that used `tx`.

  async #commit (transaction: StoreTransaction, completion: Completion): Promise<Decision | null> {
    try {
      const result = await this.#store.limit(() => transaction.commit(completion))
      switch (result.kind) {
        case 'committed':
          this.#savedRequest?.onAnswer()
          this.#finish()
          this.operation.report('executed', this.#statusCode)
          return null
        case 'fenced':
          this.lose('another attempt took it over before the commit')
          return await this.#resolveCommit(completion, refuse('inProgress'))
        case 'refused':
          // A handler may catch a failed statement and answer with an error of its own. That answer is stored.
          if (result.aborted && (this.#statusCode ?? 0) >= 400) return await this.#saveWithoutWrites(completion)
          this.operation.reportError(result.error)
          await this.#leave('failure')
          return refuse('commitFailed')
      }
    } catch (error) {
      this.operation.reportError(error)
      return this.#resolveCommit(completion, refuse('storeUnavailable'))
    }
  }

  /**
   * Finds out what became of a commit that was not confirmed. The store refuses to let us leave the key if the
   * commit landed or another attempt owns the key, and the record then says which it was.
   */
  async #resolveCommit (completion: Completion, ifNotCommitted: Decision): Promise<Decision | null> {
    if (await this.#leave('failure') || this.#services.retries.has(completion.token)) return ifNotCommitted
    try {
      const record = await this.#store.read(completion.id)
      if (record === null || !this.#isSameRequest(record)) return ifNotCommitted
      // Another attempt may have committed the same text. Only the one that finished a record can finish it again.
      const hasLanded = record.finished && record.answer === completion.answer && await this.#store.complete(completion)
      if (!hasLanded) return newOwnersAnswer(record)
      this.operation.report('executed', this.#statusCode)
      return null
    } catch (error) {
      this.operation.reportError(error)
      return refuse('storeUnavailable')
    }
  }

  async #saveWithoutWrites (completion: Completion): Promise<Decision | null> {
    await this.rollBack()
    return this.#save(completion)
  }

  /** Undoes the handler's writes through `tx`, and refuses any more. It never rejects. */
  async rollBack (): Promise<void> {
    if (this.#state === 'running') this.#state = 'rolledBack'
    await this.#transaction?.rollback()
  }

  // The last write of a handler that has no answer to store.

  /** Leaves the key without an answer. It resolves to true if the store has confirmed that. */
  async #leave (outcome: Outcome): Promise<boolean> {
    await this.rollBack()
    if (this.#steps === null) return this.#leaveNow(outcome)
    // A step that is still running keeps the key until it ends, but keeps the client waiting for `timeoutMs` at most.
    const steps = this.#steps.settled()
    if (await this.#store.limit(() => steps).then(() => true, () => false)) return this.#leaveNow(outcome)
    steps.then(() => this.#leaveNow(outcome))
    return false
  }

  async #leaveNow (outcome: Outcome): Promise<boolean> {
    const exit = actionFor(outcome, this.operation.policy, this) as Exit
    // If saving the request failed, no step began. The save may have reached the store even so, and must not be resumed.
    const forbidsResume = this.isResumable ? this.#isRefusal(outcome) : this.#savedRequest?.hasTriedToSave === true
    const lastLine = forbidsResume ? stopLine(this.claim.token) : ''
    await this.#savedRequest?.beforeLeaving(forbidsResume)
    this.#renewer.stop()
    if (exit !== 'delete') await this.#renewer.renewal
    const send = async (): Promise<boolean> => {
      const wasOwner = await this.#store.leave(this.claim, exit, (this.#steps?.unsaved ?? '') + lastLine)
      if (wasOwner) this.operation.report(exit === 'abandon' ? 'failed' : 'released', this.#statusCode)
      return wasOwner
    }
    try {
      const wasOwner = await send()
      this.#finish()
      return wasOwner
    } catch (error) {
      this.operation.reportError(error)
      this.#retry(send, 0)
      return false
    }
  }

  #isRefusal (outcome: Outcome): boolean {
    return outcome === 'refusal' || this.wasReleased
  }

  // What happens when the store fails, or the key has gone to another owner.

  get isRenewing (): boolean {
    return this.#renewer.isRenewing
  }

  get hasLostLease (): boolean {
    return this.#lostBecause !== null
  }

  /** Stops renewing the lease, aborts `signal` and rolls `tx` back. */
  lose (cause: string): void {
    // The store also refuses a renewal that crosses this attempt's own last write, and that is no loss.
    if (!this.isRenewing || (cause === LOST.refused && this.#state === 'ending')) return
    this.#lostBecause = new OwnershipLost(cause)
    // The engine forgets the attempt now, because its handler may never return.
    this.#finish()
    this.operation.report('lease_lost')
    if (this.#state !== 'ending') this.rollBack()
    this.#controller?.abort(this.#lostBecause)
    this.onLost?.()
  }

  #saveLater (completion: Completion): void {
    const bytes = Buffer.byteLength(completion.answer)
    const fits = this.#services.retries.hasRoomFor(bytes)
    // Without room for the answer, the record can still say that the request finished.
    const pending = fits ? completion : { ...completion, answer: UNKEPT_ANSWER }
    if (!fits) this.operation.reportError('the retry queue has no room for the answer, so retries will get 410', 'dropped')
    this.#retry(async () => await this.#store.complete(pending) || this.#saveAsFormerOwner(pending), fits ? bytes : 0)
  }

  #retry (send: () => Promise<unknown>, bytes: number): void {
    this.#services.retries.add(this.claim.token, {
      send: () => send().then(() => true),
      giveUpAfterMs: this.claim.leaseMs + this.claim.ttlMs,
      bytes,
      onEnd: dropCause => {
        if (dropCause !== null) this.operation.reportError(dropCause, 'dropped')
        this.#finish()
      }
    })
  }

  /** The store refused the answer, so the record is gone or has a new owner. If it is gone, this makes it again. */
  async #saveAsFormerOwner (completion: Completion): Promise<Decision | null> {
    this.lose('the store did not take its answer')
    const record = await this.#store.claim(this.claim)
    if (record === null || (!record.finished && record.token === completion.token)) {
      return await this.#store.complete(completion) ? null : refuse('inProgress')
    }
    // If the key has gone to another request, no retry could fetch this answer, so the client gets it now.
    return this.#isSameRequest(record) ? newOwnersAnswer(record) : null
  }

  #isSameRequest (record: StoredRecord): boolean {
    return matches(record.fingerprint, this.operation.fingerprint)
  }
}

function newOwnersAnswer (record: StoredRecord): Decision {
  return record.finished ? replayOf(record) : refuse('inProgress')
}
