import t from 'tap'
import { DATABASES, keysNamed, kindsOf, MIB, startCapped } from './harness.js'

const HEAP_MIB = 64
const options = { timeout: 120_000 }

t.setTimeout(280_000)

t.test('a body may nest 256 levels deep', options, async t => {
  const { post, stats } = await startCapped(t, HEAP_MIB)
  const arrays = (levels: number) => '['.repeat(levels) + ']'.repeat(levels)
  const objects = (levels: number) => '{"a":'.repeat(levels) + '1' + '}'.repeat(levels)

  for (const nested of [arrays, objects]) {
    for (const levels of [257, 150_000]) {
      const { status, text } = await post(nested.name, nested(levels))
      t.equal(status, 400, `${levels} levels of ${nested.name}`)
      t.match(JSON.parse(text), { error: 'idempotency_request_invalid', detail: /more than 256 levels of nesting/ })
    }
    t.has(await post(nested.name, nested(256)), { status: 201, replayed: false }, 'the refusals left the key unused')
    t.has(await post(nested.name, nested(256)), { status: 201, replayed: true })
  }
  t.equal((await stats()).runs, 2)
})

for (const store of ['memory', 'redis', 'postgres']) {
  t.test(`${store}: an answer of up to 1 MiB is kept, and a larger one is only delivered`, options, async t => {
    const { post, stats } = await startCapped(t, HEAP_MIB, await DATABASES[store]?.(t))
    for (const form of ['textBytes', 'streamBytes']) {
      const first = await post(`${form}-fits`, { [form]: MIB })
      t.has(first, { status: 201, bytes: MIB })
      t.same(await post(`${form}-fits`, { [form]: MIB }), { ...first, replayed: true })

      t.has(await post(`${form}-over`, { [form]: MIB + 1 }), { status: 201, bytes: MIB + 1 })
      t.same(kindsOf([await post(`${form}-over`, { [form]: MIB + 1 })]), { '410 idempotency_response_not_stored': 1 })
    }
    t.equal((await stats()).runs, 4)
  })
}

t.test('a huge streamed answer passes through without being held', options, async t => {
  const { post, stats } = await startCapped(t, HEAP_MIB)
  const streamBytes = 512 * MIB
  const before = await stats()
  t.has(await post('huge', { streamBytes }), { status: 201, bytes: streamBytes })
  // Buffers live outside the heap, so its cap alone would not notice.
  t.ok((await stats()).peakBytes - before.peakBytes < streamBytes / 3, 'the process grew by far less than the answer')
})

t.test('a memory store with maxRecords records refuses new keys and keeps the old', options, async t => {
  const { flood, stats } = await startCapped(t, HEAP_MIB, { capacity: { maxRecords: 500 } })
  const keys = keysNamed('key', 800)
  for (const success of ['201', '201 replayed']) {
    const { answered, all } = flood(keys)
    await all
    t.same(kindsOf(answered), { [success]: 500, '503 idempotency_store_unavailable': 300 })
  }
  t.equal((await stats()).runs, 500)
})

t.test('a memory store stops at maxBytes, when it is offered several heaps of answers', options, async t => {
  const { post } = await startCapped(t, HEAP_MIB, { capacity: { maxBytes: 8 * MIB } })
  const body = { textBytes: MIB / 2 }
  const answers = []
  for (const key of keysNamed('key', HEAP_MIB * 6)) answers.push(await post(key, body))
  t.same(kindsOf(answers), { 201: 16, '503 idempotency_store_unavailable': answers.length - 16 })
  t.same(await post('key-0', body), { ...answers[0], replayed: true })
})
