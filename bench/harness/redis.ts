import { Redis } from 'ioredis'
import { startCluster } from '../../test/engines/topologies.js'
import { startRedis, type TestServer } from '../../test/support/servers.js'
import type { Store } from './store.js'

export interface RedisStore extends Store {
  readonly client: Redis
  usedBytes (): Promise<number>
}

export async function openRedis (): Promise<RedisStore> {
  const server = await startRedis()
  return watch([{ ...server, admin: new Redis(server.url) }])
}

export async function openRedisCluster (): Promise<RedisStore> {
  // Its nodes are stopped with the store.
  return watch(await startCluster({ teardown () {} }))
}

async function watch (nodes: Array<TestServer & { admin: Redis }>): Promise<RedisStore> {
  const clients = nodes.map(node => node.admin)
  const info = async (client: Redis, field: string) => new RegExp(`^${field}:(.*)`, 'm').exec(await client.info())![1]!
  const sum = async (read: (client: Redis) => Promise<number | string>) =>
    (await Promise.all(clients.map(read))).reduce<number>((total, value) => total + Number(value), 0)
  const append = await info(clients[0]!, 'aof_enabled') === '1' ? 'on' : 'off'

  return {
    client: clients[0]!,
    url: nodes[0]!.url,
    description: `Redis ${await info(clients[0]!, 'redis_version')} (${nodes.length > 1 ? `Cluster of ${nodes.length}, ` : ''}appendonly ${append})`,
    cpuMicros: async () => 1e6 * (await sum(client => info(client, 'used_cpu_sys')) + await sum(client => info(client, 'used_cpu_user'))),
    countRecords: () => sum(client => client.dbsize()),
    usedBytes: () => sum(client => info(client, 'used_memory')),
    async empty () {
      await Promise.all(clients.map(client => client.flushall('SYNC')))
    },
    async stop () {
      for (const client of clients) client.disconnect()
      await Promise.all(nodes.map(node => node.stop()))
    }
  }
}
