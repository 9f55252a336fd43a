import type { Ending, Kind } from './history.js'

export const INSTANCES = 3
export const ACCOUNTS = ['north', 'south', 'east']
export const secretOf = (account: string) => `secret-of-${account}`

export const LEASE_MS = 1000
/** Longer than the lease, so that only renewal keeps the plain route's key. */
export const PLAIN_HANDLER_MS = 1600
export const STEPS = ['hold', 'capture']
/** The pause between a charge and its order, so that faults often fall between the two. */
export const ORDER_PAUSE_MS = 100
/** The share of calls to `resume` that fail in one of their route's ways. */
export const RESUME_MISHAP_CHANCE = 0.1

/** The endings other than success that each route knows, and the share of its requests that ask for one. */
export const MISHAPS: Partial<Record<Kind, { chance: number, endings: Ending[] }>> = {
  failing: { chance: 0.8, endings: ['throw', 'throw sdk 429', 'answer 504', 'throw first', 'throw own 429', 'release'] },
  steps: { chance: 0.1, endings: ['cut off'] },
  record: { chance: 0.2, endings: ['throw', 'roll back'] },
  defer: { chance: 0.03, endings: ['bad statement'] },
  order: { chance: 0.3, endings: ['cut off', 'throw', 'roll back'] },
  txOrder: { chance: 0.3, endings: ['cut off', 'throw'] }
}

export type Store = 'postgres' | 'redis'
