import { OwnershipLost, StoreError } from './errors.js'
import type { Operation } from './operation.js'
import type { Lease } from './store.js'
import type { TimedStore } from './timed-store.js'

// Two renewals in a row can fail before the lease lapses.
const RENEWALS_PER_LEASE = 3

export interface LeaseHolder {
  /** The store no longer knows this token as the owner of an unfinished record. */
  onRenewalRefused: () => void
  onLeaseLost: (reason: Error) => void
}

/** Renews one attempt's lease until it is stopped, and tells the holder if the lease is lost. */
export class LeaseKeeper {
  readonly #store: TimedStore
  readonly #lease: Lease
  readonly #operation: Operation
  readonly #holder: LeaseHolder
  readonly #deadlineMs: number
  #confirmedAtMs: number
  #timer: NodeJS.Timeout | null = null
  #renewal: Promise<void> | null = null

  constructor (store: TimedStore, lease: Lease, operation: Operation, holder: LeaseHolder) {
    this.#store = store
    this.#lease = lease
    this.#operation = operation
    this.#holder = holder
    this.#confirmedAtMs = performance.now()
    this.#deadlineMs = this.#confirmedAtMs + operation.policy.maxProcessingMs
    this.#schedule(operation.policy.maxProcessingMs)
  }

  get isRenewing (): boolean {
    return this.#timer !== null
  }

  /** The latest renewal, which would undo a lease's end if it landed afterwards. */
  get renewal (): Promise<void> | null {
    return this.#renewal
  }

  stop (): void {
    if (this.#timer !== null) clearTimeout(this.#timer)
    this.#timer = null
  }

  lose (cause: string): void {
    if (this.#timer === null) return
    this.stop()
    this.#holder.onLeaseLost(new OwnershipLost(cause))
  }

  #schedule (remainingMs: number): void {
    const delayMs = Math.ceil(Math.min(this.#lease.leaseMs / RENEWALS_PER_LEASE, remainingMs))
    this.#timer = setTimeout(LeaseKeeper.#tick, delayMs, this)
  }

  static #tick (keeper: LeaseKeeper): void {
    const nowMs = performance.now()
    if (nowMs >= keeper.#deadlineMs) return keeper.lose('it ran for longer than maxProcessingMs')
    keeper.#schedule(keeper.#deadlineMs - nowMs)
    keeper.#renewal = keeper.#renew(nowMs)
  }

  async #renew (sentAtMs: number): Promise<void> {
    try {
      if (await this.#store.renew(this.#lease)) this.#confirmedAtMs = Math.max(this.#confirmedAtMs, sentAtMs)
      else this.#holder.onRenewalRefused()
    } catch (error) {
      if (this.#timer === null) return
      this.#operation.report('store_error', StoreError.from(error))
      // Where nobody may take over, the owner keeps the key through an outage of any length.
      const { onAbandoned, transactional } = this.#operation.policy
      const mayHaveLapsed = performance.now() - this.#confirmedAtMs > this.#lease.leaseMs
      if (mayHaveLapsed && (onAbandoned === 'rerun' || transactional)) this.lose('its lease could not be renewed in time')
    }
  }
}
