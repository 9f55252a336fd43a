// What a run leaves for the checker. It imports nothing, so the checker shares no code with what it judges.

/** The service's two routes, and the seven that routes.ts adds. */
export type Kind = 'payment' | 'refund' | 'steps' | 'plain' | 'failing' | 'record' | 'defer' | 'order' | 'txOrder'

/** These routes have `resume`. They make a charge and then write an order, with `record` or through `tx`. */
export const ORDER_KINDS: Kind[] = ['order', 'txOrder']

/** How a request tells its handler to end, if that runs. It is sent in a header, so it does not make another request. */
export type Ending =
  | 'succeed'
  // The failing route takes effect, and then does one of these.
  | 'throw' | 'throw sdk 429' | 'answer 504'
  // The failing route does one of these and has no effect.
  | 'throw first' | 'throw own 429' | 'release'
  // A step reaches the provider and then throws, so it never returns.
  | 'cut off'
  // The app's transaction is rolled back after `record`, and nothing is thrown.
  | 'roll back'
  // One of the deferred statements breaks a constraint.
  | 'bad statement'

export const UNKNOWN = 'idempotency_outcome_unknown'

/** One account's use of one key. */
export interface Operation {
  kind: Kind
  account: string
  key: string
  /** Of a refund: the payment that it draws on. */
  paymentId?: string
  /** Its client sends one request and never retries. The key is not asked for again until the orders have been counted. */
  neverRetries?: boolean
  exchanges: Exchange[]
}

/** One request and its answer. The requests of an operation differ only in `amount`. */
export interface Exchange {
  number: number
  instance: number
  amount: number
  ending: Ending
  sentAtMs: number
  endedAtMs: number
  /** 0 when no answer came. */
  status: number
  /** A success's body, a refusal's `error`, or the code of a failed connection. */
  text: string
  replayed: boolean
}

export type FaultKind =
  | 'kill' | 'freeze' | 'reset' | 'refuse' | 'hang' | 'restart postgres'
  // These hit the service's own Redis.
  | 'restart redis' | 'wipe'
  // These hit the replicated Redis of the plain and the failing route.
  | 'restart primary' | 'planned failover' | 'lagging failover'

export interface Fault {
  /** A stall is observed, not injected: an instance was slow to reach its store, as on a busy machine. */
  kind: FaultKind | 'stall'
  /** Absent when it hits them all. */
  instance?: number
  fromMs: number
  untilMs: number
}

/** A row, a charge at the provider, or a line in the ledger file. */
export interface Effect {
  kind: Kind
  id: string
  account: string
  amount: number
  /** A refund's row has no key. It is known by its payment and its amount. */
  key?: string
  paymentId?: string
  /** The step that made it, on a route that has several. */
  step?: string
  /** Of an order: the charge that paid for it, and whether `resume` wrote it. */
  chargeId?: string
  isResumed?: boolean
  /** Of a ledger entry: the exchange that caused it, and the id by which an operator finds it. */
  exchange?: number
  operationId?: string
  /** Of a row in the ledger table: the Postgres transaction that wrote it. */
  transaction?: string
}

export interface History {
  operations: Operation[]
  faults: Fault[]
  effects: Effect[]
  /** The effects after the faults and the time allowed for `resume`, before any key was asked for again. */
  effectsBeforeAskingAgain: Effect[]
  /** When the last fault was over. */
  calmAtMs: number
  /** When the operator had settled or released every listed key, and how many of each there were. */
  reconciled: { atMs: number, settled: number, released: number }
  /** How long after its request the plain route's handler may still hold a lease, with nobody listening. */
  plainHoldsMs: number
  /** The output of processes that ended without being killed. */
  crashes: string[]
}

/** One monotonic clock for every process on the machine. */
export const nowMs = (): number => Number(process.hrtime.bigint() / 1000n) / 1000
