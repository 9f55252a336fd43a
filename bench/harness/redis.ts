import type { Redis } from 'ioredis'
import { startCluster } from '../../test/engines/topologies.js'
import { startReplicated } from '../../test/support/redis-group.js'
import type { TestServer } from '../../test/support/servers.js'
import type { Store } from './store.js'

export interface RedisStore extends Store {
  readonly client: Redis
  usedBytes (): Promise<number>
}

type Node = TestServer & { admin: Redis }

// The store keeps these beside its records: the list of replicas, and the index of unfinished keys.
const OWN_KEYS = ['replicas', 'unfinished', 'unfinished-sweep'].map(name => `idempotency:@${name}`)

// The servers are stopped with the store.
const NO_TEARDOWN = { teardown () {} }

/** A server with an append-only file, as the plugin requires by default. */
export async function openRedis (replicaCount: number = 0): Promise<RedisStore> {
  const { primary, replicas } = await startReplicated(NO_TEARDOWN, replicaCount)
  return watch([primary], replicas)
}

export async function openRedisCluster (): Promise<RedisStore> {
  return watch(await startCluster(NO_TEARDOWN))
}

async function watch (nodes: Node[], replicas: Node[] = []): Promise<RedisStore> {
  const clients = nodes.map(node => node.admin)
  const info = async (client: Redis, field: string) => new RegExp(`^${field}:(.*)`, 'm').exec(await client.info())![1]!
  const sum = async (read: (client: Redis) => Promise<number | string>) =>
    (await Promise.all(clients.map(read))).reduce<number>((total, value) => total + Number(value), 0)
  const append = await info(clients[0]!, 'aof_enabled') === '1' ? 'on' : 'off'
  const traits = [
    ...nodes.length > 1 ? [`Cluster of ${nodes.length}`] : [],
    ...replicas.length > 0 ? [`${replicas.length} replica${replicas.length > 1 ? 's' : ''}`] : [],
    `appendonly ${append}`
  ]

  return {
    client: clients[0]!,
    url: nodes[0]!.url,
    description: `Redis ${await info(clients[0]!, 'redis_version')} (${traits.join(', ')})`,
    cpuMicros: async () => 1e6 * (await sum(client => info(client, 'used_cpu_sys')) + await sum(client => info(client, 'used_cpu_user'))),
    countRecords: () => sum(async client => await client.dbsize() - (nodes.length > 1 ? 0 : await client.exists(OWN_KEYS))),
    usedBytes: () => sum(client => info(client, 'used_memory')),
    async empty () {
      await Promise.all(clients.map(client => client.flushall('SYNC')))
    },
    async stop () {
      const servers = [...nodes, ...replicas]
      for (const { admin } of servers) admin.disconnect()
      await Promise.all(servers.map(server => server.stop()))
    }
  }
}
