import { connect } from 'node:net'
import { text } from 'node:stream/consumers'
import t from 'tap'
import { readPage } from '../../plugins/payments/pages.js'
import { paymentsTable } from '../../plugins/payments/tables.js'
import { acme, asRead, times } from './client.js'
import { backend, startApp, testOnEachStore } from './harness.js'

const find = (api, reference: string, more = {}) => api.send(`/payments?${new URLSearchParams({ reference, ...more })}`)

testOnEachStore('a reference is kept as it was sent, and finds only its own payment', async (t, db) => {
  const api = await startApp(t, db.env)
  await api.pay('without')
  const references = [
    'order-1', 'ORDER-1', 'order-1 ', 'order-%', 'order_1', '42', 'null', 'a+b c&limit=1;#', '%FC', 'caf\u00e9', 'cafe\u0301',
    '\'); DROP TABLE payments; -- $1 \\', times(255, n => String.fromCodePoint(0x20000 + n * 157)).join('')
  ]
  const answers = await Promise.all(references.map((reference, n) => api.pay(`k${n}`, { ...acme, reference })))
  for (const [n, reference] of references.entries()) {
    t.equal(answers[n].json.reference, reference)
    t.strictSame((await find(api, reference)).json, { data: [asRead(answers[n])], nextCursor: null })
  }
  t.strictSame((await find(api, 'order')).json, { data: [], nextCursor: null })

  for (const body of [acme, { ...acme, reference: 'order-2' }]) t.equal((await api.pay('k0', body)).status, 422)
  await api.refund(answers[0].json.paymentId, 'refund', 1)
  if (db.store === 'redis') await db.wipeRedis()
  const retry = await api.pay('k0', { ...acme, reference: 'order-1' })
  t.hasStrict(retry, { status: 201, text: answers[0].text }, 'a refund does not change the first answer')
})

t.test('payments that share a reference are paged within their account', async t => {
  const api = await startApp(t, { ...(await backend(t, 'postgres')).env, API_KEYS: 'alice:a,bob:b' })
  const [alice, bob] = [api.as('a'), api.as('b')]
  const hers = []
  for (const key of ['1', '2', '3']) hers.unshift(asRead(await alice.pay(key, { ...acme, reference: 'r' })))
  const his = asRead(await bob.pay('1', { ...acme, reference: 'r' }))
  const other = asRead(await alice.pay('4', { ...acme, reference: 'other' }))

  const first = (await find(alice, 'r', { limit: 2 })).json
  t.strictSame(first.data, hers.slice(0, 2))
  t.strictSame((await find(alice, 'r', { cursor: first.nextCursor })).json, { data: [hers[2]], nextCursor: null })
  t.strictSame((await find(bob, 'r')).json.data, [his])
  for (const { paymentId } of [his, other]) {
    t.match(await find(alice, 'r', { cursor: paymentId }), { status: 400, json: { detail: /"cursor"/ } })
  }
})

t.test('a search that cannot be read gets 400, and never an empty page', async t => {
  const api = await startApp(t, (await backend(t, 'postgres')).env)
  for (const value of ['', '+', 'a%00b', 'x'.repeat(256), 'a&reference=b']) {
    t.match(await api.send(`/payments?reference=${value}`), { status: 400, json: { detail: /"reference" must be/ } }, value)
  }
  for (const value of ['M%FCller', '%ED%A0%80', '100%']) {
    t.match(await api.send(`/payments?reference=${value}`), { status: 400, json: { detail: /percent-encoded UTF-8/ } }, value)
  }

  // curl sends a query's characters as they were typed.
  const socket = connect(Number(new URL(api.url).port), '127.0.0.1')
  socket.write('GET /payments?reference=Müller HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n')
  t.match(await text(socket), /^HTTP\/1.1 400 .*percent-encoded/s)
})

t.test('a search reads an index that holds only the payments with a reference', async t => {
  const db = await backend(t, 'postgres')
  const { app } = await startApp(t, db.env)
  const indexBytes = async () => (await db.sql("SELECT pg_relation_size('payments_reference') AS bytes"))[0].bytes
  const addPayments = (reference: string) => db.sql(`INSERT INTO payments (account, amount, currency, recipient, reference)
    SELECT 'a', 1, 'USD', 'ACME', ${reference} FROM generate_series(1, 3000) n`)
  const emptyBytes = await indexBytes()
  await addPayments('NULL')
  t.equal(await indexBytes(), emptyBytes)
  await addPayments("'r' || n")
  await db.sql('ANALYZE payments')

  const explain = { query: (sql, values) => app.pg.query(`EXPLAIN ${sql}`, values) }
  for (const cursor of [undefined, crypto.randomUUID()]) {
    const plan = JSON.stringify(await readPage(explain, paymentsTable, { account: 'a', reference: 'r7' }, { limit: 100, cursor }))
    t.match(plan, 'payments_reference')
    t.notMatch(plan, /Seq Scan|payments_page/)
  }
})
