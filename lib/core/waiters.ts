import type { Operation } from './operation.js'
import type { StoredRecord } from './store.js'
import type { TimedStore } from './timed-store.js'

export const MAX_WAITERS_PER_KEY = 1000
export const MAX_WAITERS = 10_000

const MIN_POLL_MS = 4
const MAX_POLL_MS = 50
const MAX_POLLS_PER_MS = 10

export type Wake =
  | { kind: 'changed', record: StoredRecord | null }
  /** Out of time or of room, or the client has left. */
  | { kind: 'gaveUp' }
  | { kind: 'failed', error: unknown }

interface Waiter {
  operation: Operation
  timer: NodeJS.Timeout
  resolve: (wake: Wake) => void
}

interface Watch {
  id: string
  waiters: Set<Waiter>
  sinceMs: number
  /** Null while a read is out. */
  timer: NodeJS.Timeout | null
  poked: boolean
}

const GAVE_UP: Wake = { kind: 'gaveUp' }

/** Duplicates that wait for a running request. However many wait for a key, one poll serves them all. */
export class Waiters {
  readonly #store: TimedStore
  readonly #watches = new Map<string, Watch>()
  #count = 0

  constructor (store: TimedStore) {
    this.#store = store
  }

  async wait (operation: Operation, forMs: number): Promise<Wake> {
    if (forMs <= 0 || this.#count >= MAX_WAITERS) return GAVE_UP
    const watch = this.#watches.get(operation.id) ?? this.#watch(operation.id)
    if (watch.waiters.size >= MAX_WAITERS_PER_KEY) return GAVE_UP
    return new Promise(resolve => {
      const waiter: Waiter = { operation, resolve, timer: setTimeout(() => this.#wake(watch, waiter, GAVE_UP), forMs) }
      watch.waiters.add(waiter)
      this.#count++
    })
  }

  /** This process has just changed the record, so its waiters need not wait for the next poll. */
  poke (id: string): void {
    const watch = this.#count === 0 ? undefined : this.#watches.get(id)
    if (watch === undefined) return
    if (watch.timer === null) watch.poked = true
    else this.#poll(watch)
  }

  close (): void {
    for (const watch of this.#watches.values()) this.#wakeAll(watch, GAVE_UP)
  }

  #watch (id: string): Watch {
    const watch: Watch = { id, waiters: new Set(), sinceMs: performance.now(), timer: null, poked: false }
    this.#watches.set(id, watch)
    this.#schedule(watch)
    return watch
  }

  // Polling adds at most an eighth to a wait, until so many keys are watched that it would load the store.
  #schedule (watch: Watch): void {
    const byAge = Math.min(MAX_POLL_MS, (performance.now() - watch.sinceMs) / 8)
    const delayMs = Math.ceil(Math.max(MIN_POLL_MS, byAge, this.#watches.size / MAX_POLLS_PER_MS))
    watch.timer = setTimeout(() => this.#poll(watch), delayMs)
  }

  #poll (watch: Watch): void {
    if (watch.timer !== null) clearTimeout(watch.timer)
    watch.timer = null
    watch.poked = false
    this.#store.read(watch.id).then(record => {
      if (record === null || record.finished || record.lapsed) return this.#wakeAll(watch, { kind: 'changed', record })
      for (const waiter of watch.waiters) {
        if (waiter.operation.isClientGone()) this.#wake(watch, waiter, GAVE_UP)
        else if (waiter.operation.fingerprint !== record.fingerprint) this.#wake(watch, waiter, { kind: 'changed', record })
      }
      if (watch.waiters.size === 0) return
      if (watch.poked) this.#poll(watch)
      else this.#schedule(watch)
    }, (error: unknown) => this.#wakeAll(watch, { kind: 'failed', error }))
  }

  #wakeAll (watch: Watch, wake: Wake): void {
    for (const waiter of watch.waiters) this.#wake(watch, waiter, wake)
  }

  #wake (watch: Watch, waiter: Waiter, wake: Wake): void {
    watch.waiters.delete(waiter)
    this.#count--
    clearTimeout(waiter.timer)
    waiter.resolve(wake)
    if (watch.waiters.size > 0) return
    if (watch.timer !== null) clearTimeout(watch.timer)
    this.#watches.delete(watch.id)
  }
}
