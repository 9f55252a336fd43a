import t from 'tap'
import { now } from '../../plugins/payments/clock.js'
import { acme, asRead, settled, times } from './client.js'
import { backend, startApp } from './harness.js'

t.test('payments that commit together are answered as they are read, and listed newest first', async t => {
  const db = await backend(t, 'postgres')
  const api = await startApp(t, db.env)
  const amounts = [0.01, 49.9, 99_999_999_999.99]
  const answers = await Promise.all(times(60, n => api.pay(`k${n}`, { amount: amounts[n % 3], recipient: `'${n}' é\\` })))
  for (const answer of answers) t.strictSame((await api.send(`/payments/${answer.json.paymentId}`)).json, asRead(answer))
  t.ok(await db.count('(SELECT DISTINCT xmin::text FROM payments) transactions') < 60)
  t.equal(await db.count('(SELECT DISTINCT created_at FROM payments) instants'), 60)

  const last = await api.pay('last')
  const { data } = (await api.send('/payments?limit=100')).json
  t.strictSame(data[0], asRead(last))
  t.strictSame(data.map(payment => payment.createdAt), data.map(payment => payment.createdAt).sort().reverse())
})

t.test('a payment that the table refuses fails alone', async t => {
  const db = await backend(t, 'postgres')
  const api = await startApp(t, db.env)
  await db.sql("ALTER TABLE payments ADD CHECK (recipient <> 'refused')")
  const answers = await Promise.all(times(20, n => api.pay(`k${n}`, n === 10 ? { ...acme, recipient: 'refused' } : acme)))
  t.strictSame(answers.map(answer => answer.status), times(20, n => n === 10 ? 500 : 201))
  t.equal(await db.count(), 19)
})

t.test('a payment that is blocked, or meets a full disk, gets 503, and its retry leaves one row', async t => {
  const db = await backend(t, 'postgres')
  const api = await startApp(t, db.env)
  const gate = await db.gate()
  t.equal((await api.pay('blocked')).status, 503)
  await gate.open()
  t.equal((await settled(() => api.pay('blocked'))).status, 201)

  await db.sql("CREATE OR REPLACE FUNCTION wait_at_gate() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'")
  t.equal((await api.pay('full')).status, 503)
  await db.sql('DROP FUNCTION wait_at_gate CASCADE')
  t.equal((await api.pay('full')).status, 201)
  t.equal(await db.count(), 2)
})

t.test("a payment's time is later than the last, and follows the system clock", async t => {
  const instants = times(5000, now)
  t.ok(instants.every(({ stored }, n) => n === 0 || stored > instants[n - 1].stored))
  t.ok(instants.every(({ stored, shown }) => stored.replace(/\d{3}Z$/, 'Z') === shown))

  const laterMs = Date.now() + 3_600_000
  t.capture(Date, 'now', () => laterMs)
  t.equal(now().shown, new Date(laterMs).toISOString())
})
