import type { StoreError } from './errors.js'

export type Outcome =
  | 'executed' | 'replayed' | 'waited' | 'conflict' | 'mismatch' | 'released' | 'abandoned' | 'recovered'
  | 'lease_lost' | 'store_error'

export interface Policy {
  ttlMs: number
  leaseMs: number
  maxProcessingMs: number
  waitMs: number
  transactional: boolean
  onAbandoned: 'refuse' | 'rerun'
}

/** One request, as the state machine sees it. */
export interface Operation {
  readonly id: string
  readonly fingerprint: string
  readonly policy: Policy
  /** On the clock of `performance.now()`. */
  readonly startedAtMs: number
  isClientGone: () => boolean
  report: (outcome: Outcome, error?: StoreError) => void
}
