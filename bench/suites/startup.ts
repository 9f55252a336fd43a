import { randomUUID } from 'node:crypto'
import * as contenders from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { payment, repeat, send } from '../harness/client.js'
import { figure, median, printTable } from '../harness/report.js'
import { startServer } from '../harness/server.js'

export const startup: Suite = async bench => {
  const { none, pluginMemory, pluginRedis, nodeIdempotency, powertools, pluginPostgres, textbook, servicePostgres, serviceRedis, serviceEmbedded } = contenders
  const rounds = bench.options.rounds ?? 5
  const rows = []
  for (const contender of bench.select([none, pluginMemory, pluginRedis, nodeIdempotency, powertools, pluginPostgres, textbook, servicePostgres, serviceRedis, serviceEmbedded])) {
    const [first, ...later] = await repeat(rounds + 1, 1, async () => {
      const server = await startServer(bench, contender)
      const sentAt = performance.now()
      await send(server, payment, randomUUID())
      const answerMs = performance.now() - sentAt
      await server.stop()
      return { listenMs: server.startupMs, answerMs }
    })
    rows.push({
      contender: contender.name,
      'first start, ms': figure(first!.listenMs),
      'later starts, ms': figure(median(later.map(start => start.listenMs))),
      'first answer, ms': figure(median(later.map(start => start.answerMs)), 1)
    })
  }
  printTable('Start-up', `From spawning the process until it listens, then its first payment. A first start creates what is missing; the rest are medians of ${rounds}.`, rows)
}
