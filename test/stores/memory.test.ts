import t from 'tap'
import { memoryStore } from '../../lib/index.js'
import { newClaim } from '../support/open-store.js'
import { assertReplayed, payingApp } from '../support/paying-app.js'
import { until } from '../support/until.js'

t.test('a full store answers 503, and drops no live record', async t => {
  const shop = await payingApp(t, { store: memoryStore({ maxRecords: 2 }) })
  const first = await shop.pay('a')
  const running = await shop.startPaying('b')
  t.has(await shop.pay('c'), { status: 503, retryAfter: '1', body: { error: 'idempotency_store_unavailable' } })
  t.equal(shop.runs('c'), 0)
  await assertReplayed(t, shop, 'a', first)
  await assertReplayed(t, shop, 'b', await running.finish())
})

t.test('maxBytes counts bytes, and work that was admitted can finish past it', async t => {
  const store = memoryStore({ maxBytes: 30 })
  const claims = [newClaim('a'), newClaim('b')]
  for (const claim of claims) await store.claim(claim)
  await store.complete({ ...claims[0], answer: '€'.repeat(10) })
  await t.rejects(store.claim(newClaim('c')), /maxBytes is 30/)
  t.equal(await store.complete({ ...claims[1], answer: 'more' }), true)
})

t.test('released and expired records make room', async t => {
  const store = memoryStore({ maxRecords: 1, maxBytes: 4 })
  const [released, expiring] = [newClaim('a'), newClaim('b')]
  await store.claim(released)
  await store.append({ ...released, text: 'a step\n' })
  await store.release(released)
  t.equal(await store.claim(expiring), null)
  await store.complete({ ...expiring, answer: 'an answer', ttlMs: 20 })
  t.ok(await until(() => store.claim(newClaim('c')).then(record => record === null, () => false)))
})
