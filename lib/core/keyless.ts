import { randomUUID } from 'node:crypto'
import { digest, recordId } from './identity.js'
import { Endpoint, Operation } from './operation.js'
import type { Policy } from './policy.js'
import type { IdempotencyOutcome, Logger, LogNote } from './telemetry.js'

// A finished record is needed only to find out whether a commit landed, if the database's reply to it was lost.
const FINISHED_TTL_MS = 60_000

// These outcomes say what happened to a key, so they are not reported for a request that has none.
const UNREPORTED = new Set<IdempotencyOutcome>(['executed', 'released', 'failed', 'conflict'])

/** Whether handlers under this policy may rely on `tx` or `step`, and so need an attempt even without a key. */
export function needsAttempt ({ transactional, onAbandoned }: Policy): boolean {
  return transactional || onAbandoned === 'rerun'
}

/**
 * A request without a key, which runs as the empty key of a random scope. No other request can meet that record, and
 * listings leave out empty keys. It needs a record because `tx` and `record` commit only for a record's owner.
 */
export class KeylessOperation extends Operation {
  constructor ({ method, route, policy }: Endpoint, log: Logger) {
    const id = recordId('', randomUUID())
    // The Postgres store renews a transaction's lease only during the first half of its record's time to live.
    const shortLived = { ...policy, ttlMs: FINISHED_TTL_MS, unresolvedTtlMs: 2 * policy.maxProcessingMs }
    const fingerprint = { content: digest(id), caller: '', bytes: '', format1Caller: () => '' }
    super(new Endpoint(method, route, shortLived), '', { id, fingerprint }, log, () => false)
  }

  override report (outcome: IdempotencyOutcome, statusCode?: number, note?: LogNote): void {
    if (!UNREPORTED.has(outcome)) super.report(outcome, statusCode, note)
  }
}
