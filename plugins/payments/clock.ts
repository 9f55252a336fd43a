export interface Instant {
  /** The time to the millisecond, as the API shows it. */
  shown: string
  /** The time to the microsecond, as the table keeps it. */
  stored: string
}

let offsetMs = performance.timeOrigin
let lastMicros = 0

/**
 * Returns the time of a new payment. Lists are ordered by it, so each call gives a later one. Several payments fit in
 * one millisecond of `Date.now()`, so we take the microseconds from the monotonic clock, and correct its offset whenever
 * it leaves the system clock's millisecond.
 */
export function now (): Instant {
  const wallMs = Date.now()
  const elapsedMs = performance.now()
  offsetMs = Math.min(Math.max(offsetMs, wallMs - elapsedMs), wallMs + 0.999 - elapsedMs)
  lastMicros = Math.max(lastMicros + 1, Math.round((offsetMs + elapsedMs) * 1000))
  const shown = new Date(Math.floor(lastMicros / 1000)).toISOString()
  return { shown, stored: `${shown.slice(0, -1)}${String(lastMicros % 1000).padStart(3, '0')}Z` }
}
