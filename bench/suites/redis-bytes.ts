import { randomUUID } from 'node:crypto'
import { nodeIdempotency, pluginRedis, powertools } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { payment, send, useKeys } from '../harness/client.js'
import { figure, printTable } from '../harness/report.js'
import { startServer } from '../harness/server.js'

// Redis's hash tables double in size; at this count they are three quarters full, midway between two doublings.
const KEYS = 24_576

export const redisBytes: Suite = async bench => {
  const rows = []
  for (const contender of bench.select([pluginRedis, nodeIdempotency, powertools])) {
    const redis = await bench.redis()
    const server = await startServer(bench, contender)
    await server.emptyStores()
    const bodyBytes = Buffer.byteLength(await send(server, payment, randomUUID()))
    await useKeys(server, payment, KEYS - 1, 64)
    await server.expectExecutions(KEYS)
    // Measured by emptying, with the server gone, so that its scripts and connection buffers do not count.
    await server.stop()
    const key = (await redis.client.randomkey())!
    const [valueBytes, usage] = await Promise.all([redis.client.strlen(key), redis.client.memory('USAGE', key)])
    const full = await redis.usedBytes()
    await redis.empty()
    const perKey = (full - await redis.usedBytes()) / KEYS
    rows.push({
      contender: contender.name,
      "answer's body": figure(bodyBytes),
      name: figure(Buffer.byteLength(key)),
      value: figure(valueBytes),
      '`MEMORY USAGE` less body': figure(usage! - bodyBytes),
      '`used_memory` less body': figure(perKey - bodyBytes)
    })
  }
  printTable('Redis memory for one key', `Bytes, over ${figure(KEYS)} finished payments with UUID keys. The last column includes Redis's hash tables.`, rows)
}
