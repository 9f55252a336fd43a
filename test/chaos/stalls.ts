import { setTimeout as sleep } from 'node:timers/promises'
import { type Fault, nowMs } from './history.js'
import { send } from './http.js'
import { LEASE_MS } from './settings.js'

const PROBE_INTERVAL_MS = 50
// A lease lapses when a renewal is two thirds of a lease late.
const STALL_MS = LEASE_MS / 2

/**
 * A busy machine can starve a process, and a driver reconnects some time after a fault has ended. Either may
 * cost a lease, so each instance is made to read from its store all the time, and long gaps are recorded.
 */
export async function watchStalls (port: number, instance: number, signal: AbortSignal): Promise<Fault[]> {
  const stalls: Fault[] = []
  let reachedAtMs = nowMs()
  while (!signal.aborted) {
    await sleep(PROBE_INTERVAL_MS)
    if ((await send(port, '/probe', {}, undefined, 10_000)).status !== 200) continue
    const fromMs = reachedAtMs
    reachedAtMs = nowMs()
    if (reachedAtMs - fromMs > STALL_MS) stalls.push({ kind: 'stall', instance, fromMs, untilMs: reachedAtMs })
  }
  return stalls
}
