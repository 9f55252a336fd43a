import type { Inheritance } from './attempt.js'
import type { Backlog } from './backlog.js'
import type { Admission } from './engine.js'
import { StoreError } from './errors.js'
import type { Parting } from './give-up.js'
import { parseJournal } from './journal.js'
import type { Operation } from './operation.js'
import { refuse, type UnfinishedState, type Verdict, verdictOf } from './record.js'
import type { Claim, StoredRecord, UnfinishedRecord } from './store.js'
import type { TimedStore } from './timed-store.js'
import type { Waiters } from './waiters.js'
import { withdraw } from './withdraw.js'

// A record that keeps changing hands is in progress by any measure.
const MAX_TRIES_WITHOUT_WAITING = 5

export interface ContestHost {
  readonly store: TimedStore
  readonly backlog: Backlog
  readonly waiters: Waiters
  stateOf: (record: UnfinishedRecord) => UnfinishedState
  start: (operation: Operation, claim: Claim, inheritance: Inheritance | null) => Admission
}

/** A request whose claim met an unfinished record: it waits, takes the record over, or is refused. */
export class Contest {
  readonly #host: ContestHost
  readonly #operation: Operation
  readonly #claim: Claim
  /** What this request would leave behind, were it to turn out to own the record without knowing. */
  #parting: Parting = 'forget'
  #tries = 0
  #waited = false

  constructor (host: ContestHost, operation: Operation, claim: Claim) {
    this.#host = host
    this.#operation = operation
    this.#claim = claim
  }

  /** Rejects when the store fails. */
  async decide (found: UnfinishedRecord): Promise<Admission> {
    const claim = this.#claim
    let record: StoredRecord | null = found
    try {
      // The token is this request's own after a takeover, or when a driver sent the claim twice.
      while (record?.finished === false && record.token !== claim.token) {
        const verdict = await this.#makeWay(record)
        if (verdict !== null) return verdict
        const triedTakeOver = this.#parting !== 'forget'
        record = await this.#orWithdraw(this.#host.store.claim(claim), triedTakeOver)
      }
      if (record?.finished === true) return verdictOf(record, claim.fingerprint)
      const { steps } = parseJournal(record?.journal ?? '')
      return this.#host.start(this.#operation, claim, { recovered: this.#parting === 'abandon', steps })
    } finally {
      if (this.#waited) this.#operation.report('waited')
    }
  }

  /** Resolves to null when another claim may fare better. */
  async #makeWay (record: UnfinishedRecord): Promise<Verdict | null> {
    const { store, backlog } = this.#host
    if (++this.#tries > MAX_TRIES_WITHOUT_WAITING) return refuse('inProgress')
    if (this.#tries === 1 && backlog.owes(record.token)) {
      await backlog.send(record.token)
      return null
    }
    if (record.fingerprint !== this.#claim.fingerprint) return verdictOf(record, this.#claim.fingerprint)

    const state = this.#host.stateOf(record)
    if (state === 'running') return this.#wait()
    if (state === 'abandoned' && this.#operation.policy.onAbandoned === 'refuse') return refuse('outcomeUnknown')
    this.#parting = state === 'abandoned' ? 'abandon' : 'release'
    await this.#orWithdraw(store.takeOver({ ...this.#claim, previousToken: record.token }))
    return null
  }

  async #wait (): Promise<Verdict | null> {
    const operation = this.#operation
    const wake = await this.#host.waiters.wait(operation, operation.startedAtMs + operation.policy.waitMs - performance.now())
    if (wake.kind === 'gaveUp') return refuse('inProgress')
    this.#waited = true
    if (wake.kind === 'failed') throw wake.error
    this.#parting = 'forget'
    this.#tries = 0
    return wake.record?.finished === true ? verdictOf(wake.record, operation.fingerprint) : null
  }

  async #orWithdraw<Result> (call: Promise<Result>, mayOwnAlready: boolean = false): Promise<Result> {
    try {
      return await call
    } catch (error) {
      if (mayOwnAlready || StoreError.from(error).mayHaveApplied) withdraw(this.#host, this.#claim, this.#parting)
      throw error
    }
  }
}
