import { once } from 'node:events'
import fp from 'fastify-plugin'
import { Gauge } from 'prom-client'
import type { UnresolvedCount } from '../lib/index.js'

const COUNT_TIMEOUT_MS = 2000

/** Gauges of the keys that have no answer and no owner. They are read from the store, so all instances agree. */
export default fp(async app => {
  // `/metrics` needs no API key, so the gauges of all simultaneous scrapes share one count.
  let counting: Promise<UnresolvedCount | null> | undefined

  async function count (): Promise<UnresolvedCount | null> {
    const signal = AbortSignal.timeout(COUNT_TIMEOUT_MS)
    const timedOut = once(signal, 'abort').then(() => { throw signal.reason })
    try {
      return await Promise.race([app.idempotency.countUnresolved({ signal }), timedOut])
    } catch (error) {
      app.log.warn(`Cannot count the unresolved idempotency keys: ${(error as Error).message}`)
      return null
    } finally {
      counting = undefined
    }
  }

  /** When `valueOf` gives null, the scrape has no sample, because a zero would say that all is well. */
  function addGauge (name: string, help: string, valueOf: (unresolved: UnresolvedCount | null) => number | null): void {
    app.metrics.registerMetric(new Gauge({
      name,
      help,
      registers: [],
      async collect () {
        const value = valueOf(await (counting ??= count()))
        if (value === null) this.remove()
        else this.set(value)
      }
    }))
  }

  addGauge('idempotency_unresolved_keys', 'Abandoned and released keys, up to 10,000.', found => found && found.count)
  addGauge('idempotency_unresolved_oldest_age_seconds', 'How long the oldest of them has been without an owner.',
    found => found?.oldestAgeMs == null ? null : found.oldestAgeMs / 1000)
  addGauge('idempotency_unresolved_up', '1 if the store gave that count in time, otherwise 0.', found => found ? 1 : 0)
}, { name: 'unresolved-metrics', dependencies: ['metrics', 'idempotency'] })
