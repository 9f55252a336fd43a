import { StoreError, StoreTimeout } from './errors.js'
import { type Operation, Reporter } from './operation.js'
import type { Exit } from './outcome.js'
import type { RetryQueue } from './retry-queue.js'
import type { Claim } from './store.js'
import type { TimedStore } from './timed-store.js'

/**
 * Undoes a claim or a takeover that failed with `error`. The call may have reached the store, or may reach it after any
 * delay, and its key would then look abandoned though no handler ran. So `queue` goes on undoing it until that works or
 * the key would have expired.
 */
export function undoClaim (
  store: TimedStore, queue: RetryQueue, operation: Operation, claim: Claim, exit: Exit, error: unknown
): void {
  // The retries can last for days, so they hold a reporter and not the operation, which holds the whole request.
  const reporter = new Reporter(operation.endpoint, operation.key, operation.log)
  // This becomes true when the failed call can no longer reach the store. One more try is then enough.
  let hasCallEnded = false
  // While the last try has had no reply, the key may still be held, so giving up must be reported.
  let isInDoubt = true
  queue.add(claim.token, {
    bytes: 0,
    giveUpAfterMs: claim.leaseMs + claim.ttlMs,
    send: async () => {
      isInDoubt = true
      const isLastTry = hasCallEnded
      const isDone = await store.leave(claim, exit) || isLastTry
      isInDoubt = false
      return isDone
    },
    onEnd: dropCause => { if (dropCause !== null && isInDoubt) reporter.reportError(dropCause, 'dropped') }
  })
  const send = (): Promise<void> => queue.send(claim.token)
  send()
  if (!(error instanceof StoreTimeout)) return
  // The store may still be working on the call. When it ends, we try again at once, after any try that is in flight.
  error.call
    .then(() => { hasCallEnded = true }, (late: unknown) => { hasCallEnded = !StoreError.from(late).mayHaveApplied })
    .then(send).then(send)
}
