import { acme, times } from './client.js'
import { startApp, testOnEachStore } from './harness.js'

testOnEachStore('a refund is made once, and exactly', async (t, db) => {
  const api = await startApp(t, db.env)
  const { paymentId } = (await api.pay('p', { ...acme, amount: 0.3, currency: 'eur' })).json
  const first = await api.refund(paymentId, 'a', 0.1)
  t.hasStrict(first, { status: 201, json: { paymentId, amount: 0.1, currency: 'EUR' } })
  t.hasStrict(await api.refund(paymentId, 'a', 0.1), { replayed: true, text: first.text })
  t.hasStrict(await api.refund(paymentId.toUpperCase(), 'a', 0.1), { replayed: true, text: first.text }, 'an id in upper case')
  t.match(await api.refund((await api.pay('q')).json.paymentId, 'a', 0.1), { status: 422, json: { error: 'idempotency_key_reused' } })

  const tooMuch = await api.refund(paymentId, 'b', 0.21)
  t.match(tooMuch, { status: 422, json: { error: 'refund_exceeds_payment' } })
  t.hasStrict(await api.refund(paymentId, 'b', 0.21), { status: 422, replayed: true, text: tooMuch.text }, 'a refusal is an answer too')
  t.match(await api.refund(paymentId, 'b', 0.2), { status: 422, json: { error: 'idempotency_key_reused' } })
  const rest = await api.refund(paymentId, 'c', 0.2)
  t.equal(rest.status, 201, '0.1 and 0.2 make 0.3')
  t.strictSame((await api.send(`/payments/${paymentId}/refunds`)).json, { data: [rest.json, first.json], nextCursor: null })
  t.equal(await db.count('refunds'), 2)
  t.equal((await api.send(`/payments/${paymentId}`)).json.amountRefunded, 0.3)
  t.strictSame((await api.send('/payments')).json.data.map(payment => payment.amountRefunded), [0, 0.3])
})

testOnEachStore('a refund that was refused is not made by a late retry', async (t, db) => {
  const api = await startApp(t, db.env)
  const { paymentId } = (await api.pay('p', { ...acme, amount: 10 })).json
  await api.refund(paymentId, 'mistake', 10)
  const refused = await api.refund(paymentId, 'r', 4)
  await db.sql('DELETE FROM refunds')

  t.hasStrict(await api.refund(paymentId, 'r', 4), { status: 422, text: refused.text })
  t.equal(await db.count('refunds'), 0)
})

testOnEachStore('a bad refund is a 400 that leaves its key unused', async (t, db) => {
  const api = await startApp(t, db.env)
  const { paymentId } = (await api.pay('p', { ...acme, amount: 500, currency: 'JPY' })).json
  for (const amount of [0.5, 0, -1, '10', undefined]) t.match(await api.refund(paymentId, 'r', amount), { status: 400, json: { detail: /"amount"/ } })
  t.equal(await db.records(), 1)
  t.match(await api.refund(paymentId, 'r', 10), { status: 201, replayed: false })
})

testOnEachStore('thirty racing refunds never exceed the payment', async (t, db) => {
  const instances = await Promise.all(times(2, () => startApp(t, db.env)))
  const { paymentId } = (await instances[0]!.pay('p', { ...acme, amount: 100 })).json
  const answers = await Promise.all(times(30, index => instances[index % 2]!.refund(paymentId, `r${index}`, 7)))
  t.strictSame(answers.map(answer => answer.status).sort(), [...times(14, () => 201), ...times(16, () => 422)])
  t.strictSame(await db.sql('SELECT sum(amount) FROM refunds'), [{ sum: '98' }])

  const refused = { constraint: 'payments_refunds_within_amount' }
  await t.rejects(db.sql('INSERT INTO refunds (payment_id, amount) VALUES ($1, 2.01)', [paymentId]), refused, 'nor can plain SQL')
  await t.rejects(db.sql('UPDATE refunds SET amount = 8'), refused)
  await t.rejects(db.sql('UPDATE payments SET amount = 97'), refused)
})
