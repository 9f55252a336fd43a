import type { Operation } from './operation.js'
import type { Lease } from './store.js'
import type { TimedStore } from './timed-store.js'

// Two renewals in a row can fail before the lease lapses.
const RENEWALS_PER_LEASE = 3

/** Why an attempt no longer owns its key. The text goes into the reason of its `signal`. */
export const LOST = {
  refused: 'another attempt or an operator took it over, or the store lost its record',
  tooSlow: 'it ran for longer than maxProcessingMs',
  notRenewed: 'its lease could not be renewed in time'
} as const

/** Renews one attempt's lease until it is stopped, and calls `onLost` when it finds the lease lost. */
export class LeaseRenewer {
  /** Resolves once no renewal is in flight. An owner waits for it before ending its lease, which one would revive. */
  renewal: Promise<void> | null = null
  readonly #store: TimedStore
  readonly #lease: Lease
  readonly #operation: Operation
  readonly #onLost: (cause: string) => void
  readonly #deadlineMs: number
  #confirmedAtMs = performance.now()
  #timer: NodeJS.Timeout | null = null

  constructor (store: TimedStore, lease: Lease, operation: Operation, onLost: (cause: string) => void) {
    this.#store = store
    this.#lease = lease
    this.#operation = operation
    this.#onLost = onLost
    this.#deadlineMs = this.#confirmedAtMs + operation.policy.maxProcessingMs
    this.#schedule(operation.policy.maxProcessingMs)
  }

  get isRenewing (): boolean {
    return this.#timer !== null
  }

  stop (): void {
    if (this.#timer !== null) clearTimeout(this.#timer)
    this.#timer = null
  }

  #schedule (remainingMs: number): void {
    const delayMs = Math.ceil(Math.min(this.#lease.leaseMs / RENEWALS_PER_LEASE, remainingMs))
    this.#timer = setTimeout(LeaseRenewer.#tick, delayMs, this)
  }

  static #tick (renewer: LeaseRenewer): void {
    const nowMs = performance.now()
    if (nowMs >= renewer.#deadlineMs) return renewer.#onLost(LOST.tooSlow)
    renewer.#schedule(renewer.#deadlineMs - nowMs)
    const earlier = renewer.renewal
    renewer.renewal = renewer.#renew(nowMs).then(async () => { await earlier })
  }

  async #renew (sentAtMs: number): Promise<void> {
    try {
      if (await this.#store.renew(this.#lease)) this.#confirmedAtMs = Math.max(this.#confirmedAtMs, sentAtMs)
      else this.#onLost(LOST.refused)
    } catch (error) {
      if (!this.isRenewing) return
      this.#operation.reportError(error)
      // On a route where no retry may take over, the owner keeps its key through an outage of any length.
      const { onAbandoned, transactional } = this.#operation.policy
      const mayHaveLapsed = performance.now() - this.#confirmedAtMs > this.#lease.leaseMs
      if (mayHaveLapsed && (onAbandoned === 'rerun' || transactional)) this.#onLost(LOST.notRenewed)
    }
  }
}
