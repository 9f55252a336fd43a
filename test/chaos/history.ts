// What a run leaves for the checker. It imports nothing, so the checker shares no code with what it judges.

export type Kind = 'payment' | 'refund' | 'steps' | 'plain'

/** One account's use of one key. */
export interface Operation {
  kind: Kind
  account: string
  key: string
  /** Of a refund: the payment that it draws on. */
  paymentId?: string
  exchanges: Exchange[]
}

/** One request and its answer. The requests of an operation differ only in `amount`. */
export interface Exchange {
  number: number
  instance: number
  amount: number
  sentAtMs: number
  endedAtMs: number
  /** 0 when no answer came. */
  status: number
  /** A success's body, a refusal's `error`, or the code of a failed connection. */
  text: string
  replayed: boolean
}

export type FaultKind = 'kill' | 'freeze' | 'reset' | 'refuse' | 'hang' | 'restart postgres' | 'restart redis' | 'wipe'

export interface Fault {
  /** A stall is observed, not injected: an instance was slow to reach its store, as on a busy machine. */
  kind: FaultKind | 'stall'
  /** Absent when it hits them all. */
  instance?: number
  fromMs: number
  untilMs: number
}

/** A payment's or refund's row, a charge at the provider, or a run of the plain route's handler. */
export interface Effect {
  kind: Kind
  id: string
  account: string
  amount: number
  /** A refund's row has no key. It is known by its payment and its amount. */
  key?: string
  paymentId?: string
  /** Of a steps route's charge. */
  step?: string
  /** Of the plain route's effect: the exchange that caused it, and when. */
  exchange?: number
  atMs?: number
}

export interface History {
  operations: Operation[]
  faults: Fault[]
  effects: Effect[]
  /** When the last fault was over. */
  calmAtMs: number
  /** How long after its request the plain route's handler may still hold a lease, with nobody listening. */
  plainHoldsMs: number
  /** The output of processes that ended without being killed. */
  crashes: string[]
}

/** One monotonic clock for every process on the machine. */
export const nowMs = (): number => Number(process.hrtime.bigint() / 1000n) / 1000
