import { inspect } from 'node:util'
import { StoreError } from './errors.js'
import { encodeRoute, type Fingerprint } from './fingerprint.js'
import type { Policy } from './policy.js'
import type { Decision, RefusalReason } from './record.js'
import { type IdempotencyEvent, type IdempotencyOutcome, type Logger, type LogNote, publish } from './telemetry.js'

// A store fault and a failed commit are reported where they happen.
const OUTCOME_OF: Partial<Record<RefusalReason, IdempotencyOutcome>> = {
  otherRequest: 'mismatch',
  otherCaller: 'mismatch',
  inProgress: 'conflict',
  outcomeUnknown: 'abandoned',
  notStored: 'replayed'
}

/** What all operations of one method and route have in common. */
export class Endpoint {
  readonly encoded: string

  constructor (readonly method: string, readonly route: string, readonly policy: Policy) {
    this.encoded = encodeRoute(method, route)
  }
}

/** The record that a request belongs to, and the hashes by which it is compared with that record. */
export interface Identity {
  readonly id: string
  readonly fingerprint: Fingerprint
}

/** Logs and publishes what happens to one key. */
export class Reporter {
  /** On the clock of `performance.now()`. */
  readonly startedAtMs = performance.now()

  constructor (readonly endpoint: Endpoint, readonly key: string, readonly log: Logger) {}

  report (outcome: IdempotencyOutcome, statusCode?: number, note?: LogNote): void {
    const event = this.#event(outcome)
    if (statusCode !== undefined) event.statusCode = statusCode
    publish(this.log, event, note)
  }

  /** Reports the answer that a client gets in place of a run of the handler. */
  reportDecision (decision: Decision, statusCode?: number, note?: LogNote): void {
    const outcome = decision.kind === 'replay' ? 'replayed' : OUTCOME_OF[decision.reason]
    if (outcome !== undefined) this.report(outcome, outcome === 'replayed' ? statusCode : undefined, note)
  }

  reportError (error: unknown, outcome: 'store_error' | 'dropped' = 'store_error'): void {
    publish(this.log, { ...this.#event(outcome), error: StoreError.from(error) })
  }

  /** Reports an error of the app's own, which keeps its stack and members. */
  reportThrow (outcome: IdempotencyOutcome, thrown: unknown): void {
    // pino marks an error while it serializes it, and so throws on a frozen one.
    const isLoggable = thrown instanceof Error && Object.isExtensible(thrown)
    const error = isLoggable ? thrown : new Error(inspect(thrown, { depth: 0 }))
    publish(this.log, { ...this.#event(outcome), error })
  }

  #event (outcome: IdempotencyOutcome): IdempotencyEvent {
    const { method, route } = this.endpoint
    return { outcome, key: this.key, method, route, durationMs: performance.now() - this.startedAtMs }
  }
}

/** One request with a key, or one call of `run`, as the core sees it. It holds nothing of Fastify's. */
export class Operation extends Reporter implements Identity {
  readonly id: string
  readonly fingerprint: Fingerprint
  readonly policy: Policy
  /** With `previouslyUnscoped`, the identity that this request had before its route was given a scope. */
  unscoped: Identity | null = null

  constructor (endpoint: Endpoint, key: string, identity: Identity, log: Logger, readonly isClientGone: () => boolean) {
    super(endpoint, key, log)
    this.id = identity.id
    this.fingerprint = identity.fingerprint
    this.policy = endpoint.policy
  }
}
