import { randomUUID } from 'node:crypto'
import { StoreError, UnusableStore } from '../core/errors.js'
import type { Claim, IdempotencyStore, StoreContext } from '../core/store.js'
import { TimedStore } from '../core/timed-store.js'

// If the process dies during the check, its record expires after this long.
const RECORD_MS = 60_000

/**
 * Makes each kind of store call once, so that a missing right stops start-up instead of failing requests.
 * A server that is only full or read-only may recover, so that is logged and start-up goes on.
 */
export async function verifyCalls (
  store: IdempotencyStore,
  { timeoutMs, onError }: StoreContext,
  isFullOrReadOnly: (error: StoreError) => boolean
): Promise<void> {
  const timed = new TimedStore(store, timeoutMs)
  // No client's key gives an id that starts with "@".
  const id = `@start-up-${randomUUID()}`
  const first: Claim = { id, token: randomUUID(), fingerprint: 'start-up', leaseMs: RECORD_MS, ttlMs: RECORD_MS }
  const second: Claim = { ...first, token: randomUUID() }
  const calls: Array<[name: string, call: () => Promise<unknown>]> = [
    ['claim a key', () => timed.claim(first)],
    ['read a key', () => timed.read(id)],
    ['record a step', () => timed.append({ ...first, text: '\n' })],
    ['renew a lease', () => timed.renew({ ...first, leaseMs: 0 })],
    ['take a key over', () => timed.takeOver({ ...second, previousToken: first.token })],
    ['delete a key', () => timed.leave(second, 'delete')],
    ['claim a key', () => timed.claim(first)],
    ['store an answer', () => timed.complete({ ...first, answer: '', ttlMs: 1 })],
    ['list keys', () => timed.listLapsed(null)]
  ]
  if (store.takeResumes !== undefined) {
    const entry = { route: id, id, token: first.token }
    calls.push(
      ['queue a key for resuming', () => timed.scheduleResume({ ...entry, delayMs: 0 })],
      ['find keys to resume', () => timed.takeResumes({ route: id, limit: 1, delayMs: 0 })],
      ['remove a key from the resume queue', () => timed.cancelResume(entry)]
    )
  }

  try {
    for (const [name, call] of calls) {
      const error = await call().then(() => null, StoreError.from)
      if (error === null) continue
      if (isFullOrReadOnly(error)) return onError(error)
      throw new UnusableStore(`the store cannot ${name}: ${error.message}`)
    }
  } finally {
    timed.close()
  }
}
