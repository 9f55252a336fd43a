import t from 'tap'
import { redisStore } from '../../lib/index.js'
import { redisClient } from '../support/clients.js'
import { newClaim, openStore } from '../support/open-store.js'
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
  t.same(await store.listLapsed(null), { ids: ['neighbour'], cursor: null }, 'nor does it stop a listing')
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
