import type { Backlog } from './backlog.js'
import { Misuse, StoreError } from './errors.js'
import { lookUpCommit, saveAsFormerOwner } from './former-owner.js'
import { giveUp, type Parting } from './give-up.js'
import { operationIdOf } from './identity.js'
import { type LeaseHolder, LeaseKeeper } from './lease-keeper.js'
import type { Operation } from './operation.js'
import { refuse, type Verdict } from './record.js'
import type { Listed } from './roster.js'
import { type StepFunction, type StepHost, Steps } from './steps.js'
import type { Claim, Completion, QueryConfig, QueryResult, StoreTransaction } from './store.js'
import type { TimedStore } from './timed-store.js'

export interface AttemptHost {
  readonly store: TimedStore
  readonly backlog: Backlog
  begin: (maxIdleMs: number) => StoreTransaction
  onAttemptEnd: (attempt: Attempt) => void
}

/** What earlier attempts at the same request left behind. */
export interface Inheritance {
  recovered: boolean
  steps: Map<string, string>
}

/** Null: the handler's own answer stands. */
export type Ending = Verdict | null

/** One run of a handler, from its claim to its stored answer or its release. */
export class Attempt implements LeaseHolder, StepHost, Listed {
  place = -1
  readonly claim: Claim
  readonly recovered: boolean
  readonly #host: AttemptHost
  readonly #operation: Operation
  readonly #keeper: LeaseKeeper
  #steps: Steps | null = null
  #transaction: StoreTransaction | null = null
  #controller: AbortController | null = null
  #operationId: string | null = null
  #lostBecause: Error | null = null
  #ending = false
  #rolledBack = false

  constructor (host: AttemptHost, operation: Operation, claim: Claim, inheritance: Inheritance | null) {
    this.claim = claim
    this.recovered = inheritance?.recovered ?? false
    this.#host = host
    this.#operation = operation
    this.#keeper = new LeaseKeeper(host.store, claim, operation, this)
    if (inheritance !== null) this.#steps = new Steps(this, inheritance.steps)
  }

  get operationId (): string {
    return (this.#operationId ??= operationIdOf(this.claim.id, this.claim.fingerprint))
  }

  get signal (): AbortSignal {
    this.#controller ??= new AbortController()
    if (this.#lostBecause !== null) this.#controller.abort(this.#lostBecause)
    return this.#controller.signal
  }

  get isAlive (): boolean {
    return this.#keeper.isRenewing
  }

  async query<Row> (query: string | QueryConfig, values?: readonly unknown[]): Promise<QueryResult<Row>> {
    const ended = 'tx.query was called after the answer, when the transaction had ended'
    if (this.#ending) throw this.#lostBecause ?? new Misuse(ended)
    // Even a refused query counts, so that a handler that swallows the error cannot report success.
    this.#transaction ??= this.#host.begin(this.#operation.policy.maxProcessingMs)
    if (this.#rolledBack) throw this.#lostBecause ?? new Misuse(ended)
    return this.#transaction.query(query, values)
  }

  async step<Result> (name: string, call: StepFunction<Result>): Promise<Result> {
    if (this.#ending) throw new Misuse(`step "${name}" was started after the answer, when it could no longer be recorded`)
    this.#steps ??= new Steps(this, new Map())
    return this.#steps.run(name, call)
  }

  async record (text: string): Promise<boolean> {
    const { id, token } = this.claim
    try {
      if (!await this.#host.store.append({ id, token, text })) this.onRenewalRefused()
    } catch (error) {
      this.#reportStoreError(error)
      return false
    }
    return true
  }

  onRenewalRefused (): void {
    // A renewal that crosses this attempt's own last write is refused too.
    if (!this.#ending) this.lose('another attempt or an operator took it over, or the store lost its record')
  }

  lose (cause: string): void {
    this.#keeper.lose(cause)
  }

  onLeaseLost (reason: Error): void {
    this.#lostBecause = reason
    // A handler that never returns must not be tracked, or hold a connection, for ever.
    this.#host.onAttemptEnd(this)
    this.#operation.report('lease_lost')
    if (!this.#ending) this.rollBack()
    this.#controller?.abort(reason)
  }

  /** Undoes the handler's writes through `tx`, and refuses any more. */
  async rollBack (): Promise<void> {
    this.#rolledBack = true
    await this.#transaction?.rollback()
  }

  /** Stores the answer, in one commit with the writes through `tx` if there are any. Never rejects. */
  complete (answer: string, isSuccess: boolean): Promise<Ending> {
    this.#ending = true
    const { id, token, fingerprint, ttlMs } = this.claim
    const completion: Completion = { id, token, fingerprint, answer, ttlMs }
    if (this.#transaction === null) return this.#save(completion)
    return this.#commit(this.#transaction, completion, isSuccess)
  }

  /** Stores the answer to an error that was thrown, and none of the writes before it. Never rejects. */
  async completeWithoutWrites (answer: string): Promise<Ending> {
    await this.rollBack()
    this.#transaction = null
    return this.complete(answer, false)
  }

  /** The request failed, so a retry may run it again. Resolves to whether the store confirmed it. */
  async release (): Promise<boolean> {
    this.#ending = true
    await this.rollBack()
    const steps = this.#steps?.settled()
    if (steps === undefined || await this.#endsInTime(steps)) return this.#releaseKey()
    // A step that is still out keeps the key, but must not keep the client waiting.
    steps.then(() => this.#releaseKey())
    return false
  }

  /** Nobody can tell whether the request took effect. */
  async abandon (): Promise<void> {
    this.#ending = true
    await this.rollBack()
    await this.#giveUp('abandon')
  }

  #endsInTime (work: Promise<void>): Promise<boolean> {
    return this.#host.store.limit(() => work).then(() => true, () => false)
  }

  async #releaseKey (): Promise<boolean> {
    const released = await this.#giveUp(this.#partingAfterFailure())
    if (released) this.#operation.report('released')
    return released
  }

  #partingAfterFailure (): Parting {
    // This failure says nothing of what an earlier attempt did, or of a call that `signal` cut short.
    const wasCutShort = this.#lostBecause !== null && !this.#operation.policy.transactional
    if (this.recovered || wasCutShort) return 'abandon'
    return this.#steps?.anyTookEffect === true ? 'release' : 'forget'
  }

  async #giveUp (parting: Parting): Promise<boolean> {
    this.#keeper.stop()
    if (parting !== 'forget') await this.#keeper.renewal
    const send = (): Promise<boolean> => giveUp(this.#host.store, this.claim, parting, this.#steps?.unsaved)
    try {
      const owned = await send()
      this.#end()
      return owned
    } catch (error) {
      this.#owe(send, 0, error)
      return false
    }
  }

  async #save (completion: Completion): Promise<Ending> {
    try {
      const ending = await this.#host.store.complete(completion) ? null : await this.#saveAsFormerOwner(completion)
      this.#end()
      if (ending !== null) return ending
    } catch (error) {
      const send = async (): Promise<unknown> => await this.#host.store.complete(completion) || this.#saveAsFormerOwner(completion)
      this.#owe(send, completion.answer.length, error)
    }
    this.#operation.report('executed')
    return null
  }

  #saveAsFormerOwner (completion: Completion): Promise<Ending> {
    this.lose('the store did not take its answer')
    return saveAsFormerOwner(this.#host.store, this.claim, completion)
  }

  async #commit (transaction: StoreTransaction, completion: Completion, isSuccess: boolean): Promise<Ending> {
    if (this.#rolledBack) return this.#afterFailedCommit(completion, refuse('inProgress'))
    try {
      const result = await this.#host.store.limit(() => transaction.commit(completion))
      switch (result.kind) {
        case 'committed':
          this.#end()
          this.#operation.report('executed')
          return null
        case 'fenced':
          this.lose('another attempt took it over before the commit')
          return await this.#afterFailedCommit(completion, refuse('inProgress'))
        case 'refused':
          // The handler caught a failed statement and answered with an error of its own, which stands.
          if (result.aborted && !isSuccess) return await this.completeWithoutWrites(completion.answer)
          this.#reportStoreError(result.error)
          await this.release()
          return refuse('commitFailed')
      }
    } catch (error) {
      this.#reportStoreError(error)
      return this.#afterFailedCommit(completion, refuse('storeUnavailable'))
    }
  }

  // Releasing settles a commit whose reply was lost: it is refused if the commit landed, and fences it out if not.
  async #afterFailedCommit (completion: Completion, otherwise: Verdict): Promise<Ending> {
    if (await this.release() || this.#host.backlog.owes(completion.token)) return otherwise
    try {
      const ending = await lookUpCommit(this.#host.store, completion, otherwise)
      if (ending === null) this.#operation.report('executed')
      return ending
    } catch (error) {
      this.#reportStoreError(error)
      return refuse('storeUnavailable')
    }
  }

  #owe (send: () => Promise<unknown>, bytes: number, error: unknown): void {
    this.#reportStoreError(error)
    this.#host.backlog.add(this.claim.token, {
      send: () => send().then(() => true),
      giveUpAfterMs: this.claim.leaseMs + this.claim.ttlMs,
      bytes,
      onEnd: () => this.#end()
    })
  }

  #end (): void {
    this.#keeper.stop()
    this.#host.onAttemptEnd(this)
  }

  #reportStoreError (error: unknown): void {
    this.#operation.report('store_error', StoreError.from(error))
  }
}
