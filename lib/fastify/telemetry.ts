import { channel } from 'node:diagnostics_channel'
import type { FastifyRequest, LogLevel } from 'fastify'
import type { StoreError } from '../core/errors.js'
import type { Outcome } from '../core/operation.js'

/** The name of the `diagnostics_channel` that carries every `IdempotencyEvent`. */
export const idempotencyChannel = 'fastify-idempotency-key'

export interface IdempotencyEvent {
  outcome: Outcome
  key: string
  method: string
  /** The route's pattern, such as `/payments/:id/refunds`. */
  route: string
  /** From the claim to this outcome. */
  durationMs: number
  /** With `executed`, `replayed` and `released`. */
  statusCode?: number
  /** With `store_error`. */
  error?: Error
}

const events = channel(idempotencyChannel)

const LOG_LINES: Record<Outcome, [LogLevel, string]> = {
  executed: ['debug', 'handler ran under its idempotency key'],
  replayed: ['debug', 'stored answer replayed'],
  waited: ['debug', 'waited for a duplicate request'],
  conflict: ['info', 'refused: a request with this idempotency key is in progress'],
  mismatch: ['info', 'refused: this idempotency key belongs to another request'],
  released: ['info', 'idempotency key released after a failure'],
  abandoned: ['error', 'refused: an earlier attempt with this idempotency key was abandoned, and its outcome is unknown'],
  recovered: ['warn', 'took over an abandoned idempotency key'],
  lease_lost: ['warn', 'this attempt no longer owns its idempotency key'],
  store_error: ['error', 'the idempotency store failed']
}

export interface Subject {
  readonly request: FastifyRequest
  readonly key: string
  readonly routeUrl: string
  readonly startedAtMs: number
}

export function publish ({ request, key, routeUrl, startedAtMs }: Subject, outcome: Outcome, statusCode?: number, error?: StoreError): void {
  const [level, line] = LOG_LINES[outcome]
  const durationMs = performance.now() - startedAtMs
  request.log[level]({ idempotency: { outcome, key, durationMs }, err: error }, line)
  if (!events.hasSubscribers) return

  const event: IdempotencyEvent = { outcome, key, method: request.method, route: routeUrl, durationMs }
  if (statusCode !== undefined) event.statusCode = statusCode
  if (error !== undefined) event.error = error
  events.publish(event)
}
