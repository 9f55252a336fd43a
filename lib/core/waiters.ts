import { matches } from './fingerprint.js'
import type { Operation } from './operation.js'
import type { StoredRecord } from './store.js'
import type { TimedStore } from './timed-store.js'

const MAX_WAITERS_PER_KEY = 1000
const MAX_WAITERS = 10_000

const MIN_POLL_MS = 4
const MAX_POLL_MS = 50
const MAX_POLLS_PER_MS = 10

/** The record as it was read once it was no longer running for the waiter's request. */
export interface Change {
  record: StoredRecord | null
}

interface Waiter {
  operation: Operation
  timer: NodeJS.Timeout
  resolve: (change: Change | null | Promise<never>) => void
}

interface Watch {
  id: string
  waiters: Set<Waiter>
  sinceMs: number
  /** Null while a read is in flight. */
  timer: NodeJS.Timeout | null
  /** The record changed while that read was in flight. */
  isStale: boolean
}

/** Duplicates that wait for a running request. However many wait for a key, one poll serves them all. */
export class Waiters {
  readonly #store: TimedStore
  readonly #watches = new Map<string, Watch>()
  #count = 0

  constructor (store: TimedStore) {
    this.#store = store
  }

  /** Resolves to null if `waitMs` runs out, too many are waiting, or the client leaves. It rejects if the store fails. */
  async wait (operation: Operation): Promise<Change | null> {
    const forMs = operation.startedAtMs + operation.policy.waitMs - performance.now()
    if (forMs <= 0 || this.#count >= MAX_WAITERS) return null
    const watch = this.#watches.get(operation.id) ?? this.#watch(operation.id)
    if (watch.waiters.size >= MAX_WAITERS_PER_KEY) return null
    return new Promise(resolve => {
      const waiter: Waiter = { operation, resolve, timer: setTimeout(() => this.#wake(watch, waiter, null), forMs) }
      watch.waiters.add(waiter)
      this.#count++
    })
  }

  /** This process has just changed the record, so its waiters need not wait for the next poll. */
  notify (id: string): void {
    const watch = this.#count === 0 ? undefined : this.#watches.get(id)
    if (watch === undefined) return
    if (watch.timer === null) watch.isStale = true
    else this.#poll(watch)
  }

  #watch (id: string): Watch {
    const watch: Watch = { id, waiters: new Set(), sinceMs: performance.now(), timer: null, isStale: false }
    this.#watches.set(id, watch)
    this.#schedule(watch)
    return watch
  }

  // Polling makes a wait at most an eighth longer. With many watched keys it slows down, to spare the store.
  #schedule (watch: Watch): void {
    const byAge = Math.min(MAX_POLL_MS, (performance.now() - watch.sinceMs) / 8)
    const delayMs = Math.ceil(Math.max(MIN_POLL_MS, byAge, this.#watches.size / MAX_POLLS_PER_MS))
    watch.timer = setTimeout(() => this.#poll(watch), delayMs)
  }

  #poll (watch: Watch): void {
    if (watch.timer !== null) clearTimeout(watch.timer)
    watch.timer = null
    watch.isStale = false
    this.#store.read(watch.id).then(record => {
      if (record === null || record.finished || record.lapsed) return this.#wakeAll(watch, { record })
      for (const waiter of watch.waiters) {
        if (waiter.operation.isClientGone()) this.#wake(watch, waiter, null)
        else if (!matches(record.fingerprint, waiter.operation.fingerprint)) this.#wake(watch, waiter, { record })
      }
      if (watch.waiters.size === 0) return
      if (watch.isStale) this.#poll(watch)
      else this.#schedule(watch)
    }, (error: unknown) => {
      for (const waiter of watch.waiters) this.#wake(watch, waiter, Promise.reject(error))
    })
  }

  #wakeAll (watch: Watch, change: Change): void {
    for (const waiter of watch.waiters) this.#wake(watch, waiter, change)
  }

  #wake (watch: Watch, waiter: Waiter, change: Parameters<Waiter['resolve']>[0]): void {
    watch.waiters.delete(waiter)
    this.#count--
    clearTimeout(waiter.timer)
    waiter.resolve(change)
    if (watch.waiters.size > 0) return
    if (watch.timer !== null) clearTimeout(watch.timer)
    this.#watches.delete(watch.id)
  }
}
