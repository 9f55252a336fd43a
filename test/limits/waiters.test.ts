import t from 'tap'
import { until } from '../support/until.js'
import { DATABASES, keysNamed, kindsOf, startCapped } from './harness.js'

const HEAP_MIB = 192
const SLOW = { slow: true }
const CONFLICT = '409 idempotency_key_in_progress'
const options = { timeout: 120_000 }

t.setTimeout(280_000)

for (const store of ['postgres', 'redis']) {
  t.test(`${store}: of 10,000 duplicates of a slow request, 1,000 wait, and other keys go on`, options, async t => {
    const { post, flood, stats, openGate } = await startCapped(t, HEAP_MIB, { ...await DATABASES[store](t), transactional: store === 'postgres' })
    const first = post('slow', SLOW)
    await until(async () => (await stats()).runs === 1)

    const duplicates = flood(Array(10_000).fill('slow'), SLOW)
    await until(() => duplicates.answered.length >= 9000, 90_000)
    const others = flood(keysNamed('other', 100))
    await others.all
    t.same(kindsOf(others.answered), { 201: 100 }, 'other keys are answered while the duplicates wait')
    t.same(kindsOf(duplicates.answered), { [CONFLICT]: 9000 }, 'the rest were refused without waiting')
    t.equal(duplicates.answered[0].retryAfter, '1')
    if (store === 'postgres') t.equal((await stats()).borrowed, 1, "only the first request's transaction has, or wants, a pool connection")

    await openGate()
    await duplicates.all
    const waited = duplicates.answered.slice(9000)
    t.same(kindsOf(waited), { '201 replayed': 1000 })
    t.same([...new Set(waited.map(({ text }) => text))], [(await first).text])
    t.equal((await stats()).runs, 101)
  })
}

t.test('10,000 requests wait in all', options, async t => {
  const { post, flood, stats, openGate } = await startCapped(t, HEAP_MIB)
  const keys = keysNamed('slow', 20)
  const firsts = flood(keys, SLOW)
  await until(async () => (await stats()).runs === keys.length)

  const duplicates = flood(keys.flatMap(key => Array(525).fill(key)), SLOW)
  await until(() => duplicates.answered.length >= 500, 90_000)
  t.has(await post('other'), { status: 201 })
  t.same(kindsOf(duplicates.answered), { [CONFLICT]: 500 })

  await openGate()
  await Promise.all([firsts.all, duplicates.all])
  t.same(kindsOf(duplicates.answered), { [CONFLICT]: 500, '201 replayed': 10_000 })
  t.equal((await stats()).runs, keys.length + 1)
})
