import { Cluster } from 'ioredis'
import t from 'tap'
import { redisStore } from '../../lib/index.js'
import { startFaultProxy } from '../support/fault-proxy.js'
import { assertContract, openStore } from '../support/open-store.js'
import { assertReplayed, payingApp } from '../support/paying-app.js'
import { assertServes } from './replay.js'
import { startCluster } from './topologies.js'

t.test('a cluster of three', async t => {
  const nodes = await startCluster(t)
  const connect = (t, options = {}) => {
    const client = new Cluster(nodes.map(({ port }) => ({ host: '127.0.0.1', port })), options).on('error', () => {})
    t.teardown(() => client.disconnect())
    return client
  }

  await t.test('keeps the contract, on every node', async t => {
    await assertContract(t, redisStore(connect(t)))
    for (const { admin } of nodes) t.ok(await admin.dbsize() > 0)
  })

  await t.test('keeps it with a keyPrefix', t => assertContract(t, redisStore(connect(t, { keyPrefix: 'app:' }))))

  await t.test('serves requests', async t => assertServes(t, await payingApp(t, { store: redisStore(connect(t)) })))

  await t.test('replays while a slot moves, and after', async t => {
    const shop = await payingApp(t, { store: redisStore(connect(t)) })
    const first = await shop.pay('moved')
    const key = 'idempotency:moved'
    const slot = await nodes[0].admin.cluster('KEYSLOT', key)
    const counts = await Promise.all(nodes.map(({ admin }) => admin.cluster('COUNTKEYSINSLOT', slot)))
    const [from, to] = [nodes[counts.findIndex(Boolean)], nodes[counts.indexOf(0)]]
    const [fromId, toId] = [await from.admin.cluster('MYID'), await to.admin.cluster('MYID')]

    await to.admin.cluster('SETSLOT', slot, 'IMPORTING', fromId)
    await from.admin.cluster('SETSLOT', slot, 'MIGRATING', toId)
    await from.admin.call('MIGRATE', '127.0.0.1', to.port, '', 0, 5000, 'KEYS', ...await from.admin.cluster('GETKEYSINSLOT', slot, 100))
    await assertReplayed(t, shop, 'moved', first)
    for (const { admin } of [to, from]) await admin.cluster('SETSLOT', slot, 'NODE', toId)
    await assertReplayed(t, shop, 'moved', first)
  })

  await t.test('recovers from half-open connections to healthy nodes', async t => {
    const proxies = await Promise.all(nodes.map(({ url }) => startFaultProxy(url)))
    for (const proxy of proxies) t.teardown(proxy.close)
    const natMap = Object.fromEntries(nodes.map(({ port }, i) => [`127.0.0.1:${port}`, { host: '127.0.0.1', port: proxies[i].port }]))
    const shop = await payingApp(t, { store: redisStore(connect(t, { natMap })), timeoutMs: 1000 })
    const first = await shop.payUntilAnswered('silent')
    for (const proxy of proxies) proxy.halfOpen()
    t.equal((await shop.pay('silent')).status, 503)
    await assertReplayed(t, shop, 'silent', first)
  })

  await t.test('is refused if any one node may evict', async t => {
    for (const { admin } of nodes) {
      await admin.config('SET', 'maxmemory', '1gb', 'maxmemory-policy', 'allkeys-lru')
      await t.rejects(openStore(t, redisStore(connect(t))), /may evict/)
      await admin.config('SET', 'maxmemory', 0)
    }
  })
})
