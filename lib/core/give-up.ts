import { releaseLine } from './journal.js'
import type { Lease } from './store.js'
import type { TimedStore } from './timed-store.js'

/**
 * How an owner leaves a key that it has not finished.
 * - `forget`: nothing took effect, and any request may use the key.
 * - `release`: the request failed, but its steps stand. The same request may run again.
 * - `abandon`: something may have taken effect. The route's `onAbandoned` decides.
 */
export type Parting = 'forget' | 'release' | 'abandon'

/** Resolves to false if the token does not own an unfinished record. */
export async function giveUp (store: TimedStore, lease: Lease, parting: Parting, unsavedSteps: string = ''): Promise<boolean> {
  if (parting === 'forget') return store.release(lease)
  const { id, token, ttlMs } = lease
  const text = unsavedSteps + (parting === 'release' ? releaseLine(token) : '')
  if (text !== '' && !await store.append({ id, token, text })) return false
  return store.renew({ id, token, leaseMs: 0, ttlMs })
}
