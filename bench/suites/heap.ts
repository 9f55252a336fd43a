import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { pluginMemory, pluginPostgres, pluginRedis, pluginTxPipeline, withSettings } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { payment, send } from '../harness/client.js'
import { CONNECTIONS } from '../harness/compare.js'
import { figure, printTable, progress } from '../harness/report.js'
import { startServer } from '../harness/server.js'
import { takeTurn } from '../harness/turn.js'

const HEAP_CAP_MB = 128
// A leak of as little as a pointer for each request is well above this over a million of them.
const FLAT_BYTES = 2e6
// The memory store's records are meant to be in the heap until they expire.
const MEMORY_TTL_MS = 200

export const heap: Suite = async bench => {
  const { requests, connections = CONNECTIONS, seconds = 2 } = bench.options
  const rows = []
  for (const contender of bench.select([pluginRedis, pluginPostgres, pluginTxPipeline, withSettings(pluginMemory, { ttlMs: MEMORY_TTL_MS })])) {
    const server = await startServer(bench, contender, [`--max-old-space-size=${HEAP_CAP_MB}`])
    await server.emptyStores()

    async function step () {
      const { answered } = await takeTurn(bench, server, { workload: payment, connections, seconds })
      // The memory store sweeps when a claim arrives.
      await sleep(MEMORY_TTL_MS)
      await send(server, payment, randomUUID())
      const { heapUsed, external, rss } = await server.ask('memory')
      return { answered, bytes: heapUsed + external, rss }
    }
    const warm = await step()
    const steps = []
    let answered = 0
    while (answered < requests) {
      progress(`Memory: ${contender.name}, ${figure(answered)} requests`)
      steps.push(await step())
      answered += steps.at(-1)!.answered
    }
    await server.emptyStores()
    await server.stop()

    const growth = steps.at(-1)!.bytes - warm.bytes
    const megabytes = (bytes: number) => figure(bytes / 1e6, 1)
    rows.push({
      contender: contender.name,
      requests: figure(answered),
      'warm, MB': megabytes(warm.bytes),
      'midway, MB': megabytes(steps[(steps.length - 1) >> 1]!.bytes),
      'end, MB': megabytes(steps.at(-1)!.bytes),
      'highest RSS, MB': megabytes(Math.max(...steps.map(({ rss }) => rss))),
      flat: growth < FLAT_BYTES ? 'yes' : 'NO'
    })
  }
  printTable('Memory over a long run', `Heap and buffers after a collection, under a ${HEAP_CAP_MB} MB heap cap, with a new key for each request. ` +
    `Flat is growth under ${FLAT_BYTES / 1e6} MB. The memory store keeps answers for ${MEMORY_TTL_MS} ms here.`, rows)
}
