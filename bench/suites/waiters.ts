import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { nodeIdempotency, pluginMemory, pluginPostgres, pluginRedis, pluginTx, textbookTx, withSettings } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { payment, repeat, send } from '../harness/client.js'
import { figure, median, percentile, printTable } from '../harness/report.js'
import { startServer, type Server } from '../harness/server.js'

// Handlers' times are spread over a range, so that no polling interval is favoured.
const ranges = [{ fromMs: 30, toMs: 130, samples: 20 }, { fromMs: 600, toMs: 900, samples: 8 }]
const DUPLICATE_AFTER_MS = 15
// The textbook recipe holds two of its ten connections for each pair.
const PAIRS_AT_ONCE = 4

/** The time between the first answer and its duplicate's. */
async function lagMs (owner: Server, waiter: Server, handlerMs: number): Promise<number> {
  const key = randomUUID()
  const answer = async (server: Server) => ({ body: await send(server, { ...payment, path: `/slow/${handlerMs}` }, key), at: performance.now() })
  const [first, second] = await Promise.all([answer(owner), sleep(DUPLICATE_AFTER_MS).then(() => answer(waiter))])
  if (first.body !== second.body) throw new Error(`${owner.contender.name} gave a waiting duplicate another answer than the first`)
  return Math.abs(second.at - first.at)
}

export const waiters: Suite = async bench => {
  const rows = []
  for (const contender of bench.select([pluginRedis, nodeIdempotency, pluginPostgres, pluginTx, textbookTx, pluginMemory])) {
    const start = () => startServer(bench, withSettings(contender, { waits: true }))
    const owner = await start()
    const instances = { same: owner, ...(contender.settings.store !== 'memory' && { another: await start() }) }
    await owner.emptyStores()

    for (const [instance, waiter] of Object.entries(instances)) {
      await repeat(PAIRS_AT_ONCE, PAIRS_AT_ONCE, () => lagMs(owner, waiter, 2 * DUPLICATE_AFTER_MS))
      const row: Record<string, string> = { contender: contender.name, instance }
      for (const { fromMs, toMs, samples } of ranges) {
        const lags = await repeat(samples, PAIRS_AT_ONCE, index => lagMs(owner, waiter, Math.round(fromMs + (toMs - fromMs) * index / samples)))
        row[`handler ${fromMs}–${toMs} ms`] = `${figure(median(lags), 1)} (${figure(percentile(lags, 1), 1)})`
      }
      rows.push(row)
    }
    await Promise.all(Object.values(instances).map(server => server.stop()))
  }
  const counts = ranges.map(({ samples }) => samples).join(' and ')
  printTable('How soon a waiter wakes', `Milliseconds between the first answer and its duplicate's: the median (and the worst) of ${counts} pairs.`, rows)
}
