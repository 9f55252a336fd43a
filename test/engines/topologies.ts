import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { findPgBouncer, required } from '../support/binaries.js'
import { redisClient } from '../support/clients.js'
import { startLocalProcess, unprivileged } from '../support/local-process.js'
import { freePort } from '../support/ports.js'
import { startRedis } from '../support/servers.js'
import { until } from '../support/until.js'

const CLUSTER_SLOTS = 16384

export function enginesFolder () {
  return required(process.env.TEST_ENGINES, 'Valkey or the newest PostgreSQL')
}

async function startNode (t, args: string[]) {
  const server = await startRedis({ args })
  t.teardown(server.stop)
  return { ...server, admin: redisClient(t, server.url) }
}

/** Three primaries that share the slots evenly. */
export async function startCluster (t) {
  const nodes = []
  for (let index = 0; index < 3; index++) {
    const busPort = await freePort()
    const node = await startNode(t, ['--cluster-enabled', 'yes', '--cluster-port', String(busPort)])
    const firstSlot = (nth: number) => Math.floor(CLUSTER_SLOTS * nth / 3)
    await node.admin.call('CLUSTER', 'ADDSLOTSRANGE', firstSlot(index), firstSlot(index + 1) - 1)
    for (const other of nodes) await other.admin.call('CLUSTER', 'MEET', '127.0.0.1', node.port, busPort)
    nodes.push(node)
  }
  for (const { admin } of nodes) await until(async () => (await admin.cluster('INFO')).includes('cluster_state:ok'))
  return nodes
}

/** A primary, a replica and a Sentinel. */
export async function startSentinelGroup (t) {
  const name = 'payments'
  const primary = await startNode(t, ['--repl-diskless-sync-delay', '0'])
  const replica = await startNode(t, [])
  await replica.admin.replicaof('127.0.0.1', primary.port)
  await until(async () => (await replica.admin.info('replication')).includes('master_link_status:up'))

  const sentinel = await startNode(t, ['--sentinel'])
  await sentinel.admin.call('SENTINEL', 'MONITOR', name, '127.0.0.1', primary.port, 1)
  await sentinel.admin.call('SENTINEL', 'SET', name, 'down-after-milliseconds', 1000, 'failover-timeout', 3000)
  await until(async () => String(await sentinel.admin.call('SENTINEL', 'REPLICAS', name)).includes('master-link-status,ok'))

  return {
    clientOptions: { name, sentinels: [{ host: '127.0.0.1', port: sentinel.port }] },
    /** Resolves once the replica has all that the primary has acknowledged. */
    async replicated () {
      await primary.admin.publish('marker', '')
      await until(async () => await primary.admin.wait(1, 100) === 1)
    },
    /** From now on the replica lags: it cannot get back in with a password that the primary does not know. */
    async cutReplication () {
      await replica.admin.config('SET', 'masterauth', 'wrong')
      await primary.admin.client('KILL', 'TYPE', 'REPLICA')
    },
    /** Crashes the primary, and resolves when Sentinel has promoted the replica. */
    async failOver () {
      await primary.halt({ kill: true })
      await until(async () => (await sentinel.admin.call('SENTINEL', 'GET-MASTER-ADDR-BY-NAME', name))[1] === String(replica.port), 60_000)
    }
  }
}

/** PgBouncer in transaction mode, with fewer server connections than it will have clients. */
export async function startPgBouncer (t, databaseUrl: string) {
  const url = new URL(databaseUrl)
  const port = await freePort()
  const config = `
[databases]
* = host=127.0.0.1 port=${url.port} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = ${port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
`
  const bouncer = await startLocalProcess({
    command: required(findPgBouncer(), 'PgBouncer'),
    prepare (folder) {
      writeFileSync(join(folder, 'pgbouncer.ini'), config)
      return ['pgbouncer.ini']
    },
    ready: /process up/,
    stopSignal: 'SIGINT',
    killSignal: 'SIGKILL',
    user: unprivileged
  })
  t.teardown(bouncer.stop)
  url.port = String(port)
  return { url: url.href }
}
