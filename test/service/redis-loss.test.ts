import { setTimeout as sleep } from 'node:timers/promises'
import t from 'tap'
import { until } from '../support/until.js'
import { acme, settled, times } from './client.js'
import { backend, startApp, startProcess } from './harness.js'

t.test('losing all of Redis leaves one payment, one refund and the same answers', async t => {
  const db = await backend(t, 'redis')
  const api = await startApp(t, db.env)
  const payment = await api.pay('pay')
  const refund = await api.refund(payment.json.paymentId, 'refund', acme.amount)
  await db.wipeRedis()

  const again = await api.pay('pay')
  t.hasStrict(again, { status: 201, text: payment.text })
  t.equal(again.headers.get('location'), payment.headers.get('location'))
  t.hasStrict(await api.refund(payment.json.paymentId, 'refund', acme.amount), { status: 201, text: refund.text })
  t.strictSame([await db.count(), await db.count('refunds')], [1, 1])
})

t.test('a changed request is still refused, and does not displace the first answer', async t => {
  const db = await backend(t, 'redis')
  const api = await startApp(t, db.env)
  const first = await api.pay('k')
  await db.wipeRedis()

  const mismatch = { status: 422, json: { status: 422, error: 'idempotency_key_reused' } }
  t.match(await api.pay('k', { ...acme, amount: 1 }), mismatch)
  t.match(await api.refund(first.json.paymentId, 'k', 1), mismatch)
  t.hasStrict(await api.pay('k'), { status: 201, text: first.text })
  t.strictSame([await db.count(), await db.count('refunds')], [1, 0])
})

t.test('attempts that run side by side after a loss share one payment', async t => {
  const db = await backend(t, 'redis')
  const api = await startApp(t, db.env)
  const gate = await db.gate()
  const attempts = []
  for (let running = 1; running <= 3; running++) {
    await db.wipeRedis()
    attempts.push(settled(() => api.pay('k')))
    await until(async () => await db.count('pg_stat_activity WHERE datname = current_database() AND wait_event_type = \'Lock\'') === running)
  }
  await gate.open()
  const answers = await Promise.all(attempts)
  t.strictSame(answers.map(answer => [answer.status, answer.text]), times(3, () => [201, answers[0]!.text]))
  t.equal(await db.count(), 1)
})

t.test('a request that arrives in time and stalls past the expiry does not pay again', async t => {
  const db = await backend(t, 'redis')
  let stall = false
  const api = await startApp(t, { ...db.env, IDEMPOTENCY_TTL_MS: '2000' }, app => app.addHook('preValidation', async () => {
    if (stall) await until(async () => await db.records() === 0)
  }))
  const first = await api.pay('k')
  stall = true
  t.hasStrict(await api.pay('k'), { status: 201, replayed: false, text: first.text })
  t.equal(await db.count(), 1)
})

t.test('a crash during a key\'s second use yields a second payment, once', async t => {
  const db = await backend(t, 'redis')
  const env = { ...db.env, IDEMPOTENCY_TTL_MS: '2000', IDEMPOTENCY_LEASE_MS: '2500', IDEMPOTENCY_WAIT_MS: '10000' }
  const [doomed, survivor] = await Promise.all([startProcess(t, env), startApp(t, env)])
  const first = await survivor.pay('k')
  await until(async () => await db.records() === 0)

  // The attempt dies with nothing written, so the only operation row is the first payment's.
  const gate = await db.gate()
  const lost = t.rejects(doomed.pay('k'))
  await gate.reached()
  await doomed.stop('SIGKILL')
  await lost
  await db.sql('SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = \'advisory\'')
  await gate.open()

  const second = await settled(() => survivor.pay('k'))
  t.equal(second.status, 201)
  t.not(second.json.paymentId, first.json.paymentId)
  t.equal(await db.count(), 2)
})

t.test('recovery finds the payment even when the lease outlasts the retention time', async t => {
  const db = await backend(t, 'redis')
  const env = { ...db.env, IDEMPOTENCY_TTL_MS: '2500', IDEMPOTENCY_LEASE_MS: '3000' }
  const [doomed, survivor] = await Promise.all([startProcess(t, env), startApp(t, env)])
  const gate = await db.gate()
  const lost = t.rejects(doomed.pay('k'))
  await gate.reached()
  await doomed.stop('SIGKILL')
  await lost
  await gate.open()
  await sleep(2500)

  t.equal((await settled(() => survivor.pay('k'))).status, 201)
  t.equal(await db.count(), 1)
})
