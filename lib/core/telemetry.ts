import { channel } from 'node:diagnostics_channel'

/** The name of the `diagnostics_channel` that carries every `IdempotencyEvent`. */
export const idempotencyChannel = 'fastify-idempotency-key'

type LogLevel = 'debug' | 'info' | 'warn' | 'error'

export type Logger = Record<LogLevel, (details: object, message: string) => void>

const LOG_LINES = {
  executed: ['debug', 'handler ran under its idempotency key'],
  replayed: ['debug', 'stored answer replayed'],
  unprotected: ['debug', 'the request has no idempotency key, so it runs unprotected'],
  waited: ['debug', 'waited for a duplicate request'],
  conflict: ['info', 'refused: a request with this idempotency key is in progress'],
  mismatch: ['info', 'refused: this idempotency key belongs to another request'],
  released: ['info', 'idempotency key freed: a retry will run the handler again'],
  failed: ['warn', 'the handler failed and may have taken effect, so its idempotency key is kept as abandoned'],
  abandoned: ['error', 'refused: an earlier attempt with this idempotency key was abandoned, and its outcome is unknown'],
  recovered: ['warn', 'took over an abandoned idempotency key'],
  resume_started: ['info', 'resuming an abandoned request'],
  resume_finished: ['info', 'resumed an abandoned request, and stored its answer'],
  resume_failed: ['warn', 'resuming an abandoned request gave no answer to store'],
  resume_given_up: ['error', 'an abandoned request will not be resumed, so its key is left to an operator'],
  lease_lost: ['warn', 'this attempt no longer owns its idempotency key'],
  store_error: ['error', 'the idempotency store failed'],
  dropped: ['error', 'a write that the idempotency store had failed was dropped']
} satisfies Record<string, [LogLevel, string]>

export type IdempotencyOutcome = keyof typeof LOG_LINES

export interface IdempotencyEvent {
  outcome: IdempotencyOutcome
  key: string
  method: string
  /** The route's pattern, such as `/payments/:id/refunds`, or the `name` that was given to `run`. */
  route: string
  /** From the claim to this outcome. */
  durationMs: number
  /** With `executed`, `replayed`, `released`, `failed`, `resume_finished` and `resume_failed`, if there was one. */
  statusCode?: number
  /** With `store_error` and `dropped`, and with `resume_failed` if something threw. */
  error?: Error
}

/** What one log line says beyond its outcome's usual text. It is not published. */
export interface LogNote {
  message: string
  fields: object
}

const events = channel(idempotencyChannel)

export function publish (log: Logger, event: IdempotencyEvent, note?: LogNote): void {
  const { outcome, key, durationMs } = event
  const [level, message] = LOG_LINES[outcome]
  const idempotency = note === undefined ? { outcome, key, durationMs } : { outcome, key, durationMs, ...note.fields }
  log[level]({ idempotency, err: event.error }, note?.message ?? message)
  if (events.hasSubscribers) events.publish(event)
}
