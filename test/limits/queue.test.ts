import t from 'tap'
import { startFaultProxy } from '../support/fault-proxy.js'
import { until } from '../support/until.js'
import { DATABASES, keysNamed, kindsOf, startCapped } from './harness.js'

const HEAP_MIB = 320
const MAX_QUEUED = 20_000
// More than the queue and the batches that are out can hold.
const OFFERED = 23_000
const REFUSED = '503 idempotency_store_unavailable'

t.setTimeout(280_000)

for (const store of ['postgres', 'redis']) {
  t.test(`${store}: 20,000 calls queue for a silent store, and more are refused at once`, { timeout: 140_000 }, async t => {
    const proxy = await startFaultProxy((await DATABASES[store](t)).url)
    t.teardown(proxy.close)
    const { post, flood, stats } = await startCapped(t, HEAP_MIB, { url: proxy.url })

    proxy.hang()
    const { answered, all } = flood(keysNamed('key', OFFERED))
    await until(() => answered.length > 0, 90_000)
    t.has(answered[0], { status: 503, retryAfter: '1' }, 'refused while the store is silent, long before timeoutMs')
    t.equal((await stats()).runs, 0)

    await proxy.heal()
    await all
    const { 201: served, ...others } = kindsOf(answered)
    t.ok(served >= MAX_QUEUED, `the ${served} that were let in are served once the store answers`)
    t.same(others, { [REFUSED]: OFFERED - served })
    t.equal((await stats()).runs, served, 'no refused request ran')
    t.has(await post(answered[0].key), { status: 201, replayed: false }, 'a refusal leaves its key unused')
  })
}
