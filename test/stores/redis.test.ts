import t from 'tap'
import { redisStore } from '../../lib/index.js'
import { MAX_REPLY_BYTES } from '../../lib/stores/batcher.js'
import { BATCH_SCRIPT, REPLICAS_SCRIPT, scriptArguments } from '../../lib/stores/redis/script.js'
import { redisClient } from '../support/clients.js'
import { assertContract, newClaim, openStore } from '../support/open-store.js'
import { startOneNodeCluster } from '../support/redis-group.js'
import { redisDatabase, startRedis } from '../support/servers.js'

const unusable = (message: RegExp) => ({ code: 'FST_IDEMPOTENCY_UNUSABLE_STORE', message })

t.test('a server that may evict is refused, unless that is allowed', async t => {
  const client = redisClient(t, (await redisDatabase(t)).url)
  const open = async (maxmemory, policy, options = {}) => {
    await client.config('SET', 'maxmemory', maxmemory, 'maxmemory-policy', policy)
    return openStore(t, redisStore(client, options))
  }
  for (const policy of ['allkeys-lru', 'volatile-lru', 'volatile-ttl']) await t.rejects(open('1gb', policy), unusable(new RegExp(`${policy}.*allowEviction`)))
  await t.resolves(open('1gb', 'allkeys-lru', { allowEviction: true }))
  await t.resolves(open('1gb', 'noeviction'))
  await t.resolves(open('0', 'allkeys-lru'), 'with no limit, no policy applies')
})

t.test('the check needs INFO but not CONFIG', async t => {
  const client = redisClient(t, (await redisDatabase(t)).url)
  await client.acl('SETUSER', 'default', '-config')
  await t.resolves(openStore(t, redisStore(client)))
  await client.acl('SETUSER', 'default', '-info')
  await t.rejects(openStore(t, redisStore(client)), unusable(/Allow INFO/))
})

t.test('a server that is down at start-up is named as the cause', async t => {
  const server = await startRedis()
  t.teardown(server.stop)
  await server.halt()
  await t.rejects(openStore(t, redisStore(redisClient(t, server.url))), unusable(/Redis.*ECONNREFUSED/))
})

t.test('a record is one readable key that expires, under the prefixes', async t => {
  const { url } = await redisDatabase(t)
  const plain = redisClient(t, url)
  for (const store of [redisStore(plain), redisStore(redisClient(t, url, { keyPrefix: 'app:' }), { prefix: 'keys:' })]) {
    const claim = newClaim('a')
    t.equal(await (await openStore(t, store)).claim(claim), null)
    await store.complete({ ...claim, answer: 'the answer' })
  }
  const keys = (await plain.keys('*')).sort()
  t.same(keys, ['app:keys:a', 'idempotency:a'])
  for (const key of keys) {
    t.match(await plain.get(key), 'the answer')
    t.ok(await plain.pttl(key) > 0)
  }
})

t.test('a key that holds something else fails alone, and is left alone', async t => {
  const client = redisClient(t, (await redisDatabase(t)).url)
  const store = await openStore(t, redisStore(client))
  const foreign = { empty: '', one: '1', text: 'a b c d\ne', cut: 'running x', headless: 'done ' }
  for (const [id, value] of Object.entries(foreign)) await client.set(`idempotency:${id}`, value)
  await client.hset('idempotency:hash', 'a', 'b')

  const refusals = [...Object.keys(foreign), 'hash'].map(id => t.rejects(store.claim(newClaim(id)), { code: 'FST_IDEMPOTENCY_STORE_ERROR' }, id))
  const claim = newClaim('neighbour')
  t.equal(await store.claim(claim), null)
  await Promise.all(refusals)
  t.same(await client.mget(Object.keys(foreign).map(id => `idempotency:${id}`)), Object.values(foreign))

  await store.renew({ ...claim, leaseMs: 0 })
  t.same((await store.listLapsed(null)).ids, ['neighbour'], 'nor does it stop a listing')
})

t.test("a lease is judged rightly when a renewal's ttl is not the claim's", async t => {
  const store = await openStore(t, redisStore(redisClient(t, (await redisDatabase(t)).url)))
  const claim = newClaim('a', { ttlMs: 3650 * 86_400_000 })
  await store.claim(claim)
  await store.renew({ ...claim, ttlMs: 1000 })
  t.has(await store.read('a'), { lapsed: false })
  await store.renew({ ...claim, leaseMs: 0, ttlMs: 2 * claim.ttlMs })
  t.has(await store.read('a'), { lapsed: true })
})

t.test('the script runs no more calls once its reply is full', async t => {
  const client = redisClient(t, (await redisDatabase(t)).url)
  const call = { token: '-', px: 60_000, text: 'running a 1 b\n', asking: false }
  await client.set('large', `done f\n${'x'.repeat(MAX_REPLY_BYTES / 2)}`)
  const reads = Array.from({ length: 10 }, () => ({ ...call, name: 'read' as const, key: 'large' }))
  const run = async (calls, maxRecordBytes) => (await client.call('eval', [BATCH_SCRIPT.lua, ...scriptArguments(calls, null, maxRecordBytes)]) as unknown[]).slice(1)
  t.equal((await run([...reads, { ...call, name: 'claim', key: 'new' }], 0)).length, 2)
  t.equal(await client.exists('new'), 0)
  t.equal((await run(reads.slice(0, 1), 1000)).length, 0, 'or when its record is larger than its share')
})

t.test('a replica counts while it is online and has spoken within 30 s, even if its lag is negative', async t => {
  const client = redisClient(t, (await redisDatabase(t)).url)
  const count = (state: string, lag: number) => client.eval(
    `local redis = { call = function () return ARGV[1] end }\n${REPLICAS_SCRIPT.lua}`,
    0,
    `role:master\r\nconnected_slaves:1\r\nslave0:ip=::1,port=6380,state=${state},offset=14,lag=${lag}\r\n`
  )
  t.same(await Promise.all([-1, 0, 29, 30].map(lag => count('online', lag))), [1, 1, 1, 0])
  t.equal(await count('wait_bgsave', 0), 0)
})

t.test('a plain client works on one endpoint that enforces slots', async t => {
  const node = await startOneNodeCluster(t)
  const store = await openStore(t, redisStore(redisClient(t, node.url)))
  await store.verify()

  const claims = Array.from({ length: 100 }, (_, i) => newClaim(`key-${i}`))
  t.same(await Promise.all(claims.map(claim => store.claim(claim))), claims.map(() => null))
  const answerOf = ({ id }) => id.padEnd(100_000, '.')
  await Promise.all(claims.map(claim => store.complete({ ...claim, answer: answerOf(claim) })))
  const records = await Promise.all(claims.map(({ id }) => store.read(id)))
  t.ok(records.every((record, i) => record.finished && record.answer === answerOf(claims[i])), 'answers that overflow a reply all arrive')
  await assertContract(t, redisStore(redisClient(t, node.url)))
})
