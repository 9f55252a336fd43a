import * as contenders from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { compare } from '../harness/compare.js'

const { none, noneInserting, pluginRedis, pluginPostgres, pluginTx, pluginTxPipeline, nodeIdempotency, powertools, textbook, textbookTx } = contenders

const groups = {
  Redis: [none, pluginRedis, nodeIdempotency, powertools],
  Postgres: [none, pluginPostgres, textbook],
  'Transactional payment': [noneInserting, pluginTx, pluginTxPipeline, textbookTx],
  'Memory store': [none, contenders.pluginMemory],
  'Redis Cluster': [contenders.pluginCluster, contenders.powertoolsCluster, pluginRedis],
  'Payments service': [contenders.servicePostgres, contenders.serviceRedis]
}

export function throughput (group: keyof typeof groups, lone = false): Suite {
  return bench => compare(bench, groups[group], [
    { title: `${group}, first request`, kind: 'first', lone },
    { title: `${group}, replay`, kind: 'replay', lone }
  ])
}

export const latency: Suite = async bench => {
  for (const group of ['Redis', 'Postgres', 'Transactional payment'] as const) await throughput(group, true)(bench)
}
