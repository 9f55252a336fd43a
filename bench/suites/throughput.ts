import * as contenders from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { payment } from '../harness/client.js'
import { compare } from '../harness/compare.js'

const { none, noneInserting, ceiling, nodeIdempotency, powertools, textbook, textbookTx } = contenders
const { pluginRedis, pluginPostgres, pluginTx, pluginTxPipeline } = contenders

const groups = {
  Redis: [none, ceiling, pluginRedis, nodeIdempotency, powertools],
  Postgres: [none, ceiling, pluginPostgres, textbook],
  'Transactional payment': [noneInserting, ceiling, contenders.pluginShare, contenders.pluginDefer, pluginTx, pluginTxPipeline, textbookTx],
  'Memory store': [none, contenders.pluginMemory],
  'Redis Cluster': [contenders.pluginCluster, contenders.powertoolsCluster, pluginRedis],
  'Payments service': [contenders.servicePostgres, contenders.serviceRedis, contenders.serviceEmbedded],
  'Step on Redis': [pluginRedis, contenders.pluginStepRedis],
  'Step on Postgres': [pluginPostgres, contenders.pluginStepPostgres],
  "Payment in the app's own transaction": [contenders.pluginRecord, pluginTx, textbookTx]
}

export function throughput (group: keyof typeof groups, lone = false): Suite {
  return bench => compare(bench, groups[group], [
    { title: `${group}, first request`, kind: 'first', lone },
    { title: `${group}, replay`, kind: 'replay', lone }
  ])
}

export const steps: Suite = async bench => {
  for (const group of ['Step on Redis', 'Step on Postgres', "Payment in the app's own transaction"] as const) {
    await compare(bench, groups[group], [{ title: `${group}, first request`, kind: 'first' }])
  }
  const paymentAfter = (count: number, bytes: number) =>
    ({ kind: 'first', workload: { ...payment, path: `/steps/${count}/${bytes}` } }) as const
  await compare(bench, [contenders.pluginStepRedis, contenders.pluginStepPostgres, contenders.pluginRecord], [
    { title: 'A payment after 20 steps of 100 B', connections: 16, ...paymentAfter(20, 100) },
    { title: 'A payment after 5 steps of 100 KB', connections: 2, ...paymentAfter(5, 100_000) }
  ])
}

export const latency: Suite = async bench => {
  for (const group of ['Redis', 'Postgres', 'Transactional payment'] as const) await throughput(group, true)(bench)
}
