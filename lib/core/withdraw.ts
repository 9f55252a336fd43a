import type { Backlog } from './backlog.js'
import { giveUp, type Parting } from './give-up.js'
import type { Claim } from './store.js'
import type { TimedStore } from './timed-store.js'

// How long a claim that was sent, and never answered, is expected to stay on its way.
const LATE_CLAIM_WINDOW_MS = 60_000

/** Takes back a claim or a takeover that failed, and yet may have landed, or land later, with no handler behind it. */
export function withdraw ({ store, backlog }: { store: TimedStore, backlog: Backlog }, claim: Claim, parting: Parting): void {
  let watchUntilMs: number | undefined
  backlog.add(claim.token, {
    bytes: 0,
    giveUpAfterMs: claim.leaseMs + claim.ttlMs,
    precaution: true,
    async send () {
      if (await giveUp(store, claim, parting)) return true
      watchUntilMs ??= performance.now() + LATE_CLAIM_WINDOW_MS
      return performance.now() > watchUntilMs
    }
  })
  backlog.send(claim.token)
}
