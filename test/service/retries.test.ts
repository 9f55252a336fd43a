import { setTimeout as sleep } from 'node:timers/promises'
import { until } from '../support/until.js'
import { acme, asRead, settled, times, type Answer } from './client.js'
import { startApp, startProcess, testOnEachStore } from './harness.js'

testOnEachStore('a retry gets the first answer, marked', async (t, db) => {
  const api = await startApp(t, db.env)
  const first = await api.pay('k')
  t.match(first, { status: 201, replayed: false })
  t.strictSame(Object.keys(first.json), ['paymentId', 'amount', 'currency', 'recipient', 'status', 'createdAt'])
  t.hasStrict(first.json, { amount: 49.9, currency: 'USD', recipient: 'ACME', status: 'succeeded' })
  t.equal(new Date(first.json.createdAt).toISOString(), first.json.createdAt)

  const retry = await api.pay('k')
  t.hasStrict(retry, { status: 201, replayed: true, text: first.text })
  t.equal(retry.headers.get('location'), `/payments/${first.json.paymentId}`)
  t.strictSame((await api.send(retry.headers.get('location')!)).json, asRead(first))
  t.equal(await db.count(), 1)
})

testOnEachStore('a changed amount gets 422, during and after the first request', async (t, db) => {
  const api = await startApp(t, db.env)
  const gate = await db.gate()
  const running = api.pay('k')
  await gate.reached()
  const mismatch = { status: 422, json: { error: 'idempotency_key_reused' } }
  t.match(await api.pay('k', { ...acme, amount: 50 }), mismatch)
  await gate.open()
  const first = await running
  t.match(await api.pay('k', { ...acme, amount: 50 }), mismatch)
  t.match(await api.pay('k', { ...acme, currency: 'EUR' }), mismatch)

  t.hasStrict(await api.pay('k', '{ "recipient" : "ACME",\r\n\t"amount": 49.90 }'), { replayed: true, text: first.text })
  t.hasStrict(await api.pay('k', { ...acme, currency: 'usd' }), { replayed: true, text: first.text })
  t.equal(await db.count(), 1)
})

testOnEachStore('a missing, blank or 256-character key gets 400, and 255 passes', async (t, db) => {
  const api = await startApp(t, db.env)
  t.match(await api.pay(undefined), { status: 400, json: { error: 'idempotency_key_missing' } })
  t.match(await api.pay('  '), { status: 400, json: { error: 'idempotency_key_missing' } })
  t.match(await api.pay('k'.repeat(256)), { status: 400, json: { error: 'idempotency_key_invalid' } })
  t.equal(await db.count(), 0)
  t.equal((await api.pay('k'.repeat(255))).status, 201)
  t.equal(await db.count(), 1)
})

for (const [path, rows] of [['/unprotected', 2], ['/payments', 1]] as const) {
  testOnEachStore(`a client that times out on ${path} and retries leaves ${rows}`, async (t, db) => {
    const api = await startApp(t, db.env, app => app.post('/unprotected', { config: { idempotency: false } }, async (_request, reply) => {
      await app.pg.query('INSERT INTO payments (account, amount, currency, recipient) VALUES (\'anonymous\', 49.9, \'USD\', \'ACME\')')
      return reply.code(201).send({})
    }))
    const gate = await db.gate()
    const patience = new AbortController()
    const first = api.post(path, 'k', acme, { signal: patience.signal })
    await gate.reached()
    patience.abort()
    await t.rejects(first)

    const retry = settled(() => api.post(path, 'k', acme))
    await gate.reached(rows)
    await gate.open()
    t.match(await retry, { status: 201, replayed: rows === 1 })
    await until(async () => await db.count() >= rows)
    t.equal(await db.count(), rows)
  })
}

testOnEachStore('twenty simultaneous duplicates over two instances pay once', async (t, db) => {
  let arrived = 0
  const instances = await Promise.all(times(2, () => startApp(t, db.env, app => app.addHook('preValidation', async () => { arrived++ }))))
  const gate = await db.gate()
  const answers: Answer[] = []
  const all = Promise.all(times(20, async index => answers.push(await instances[index % 2]!.pay('k'))))
  await gate.reached()
  await until(() => arrived === 20 && (db.store === 'postgres' || answers.length === 19))
  t.equal(answers.length, db.store === 'postgres' ? 0 : 19, 'only Postgres makes duplicates wait')
  await gate.open()
  await all

  const [first, ...others] = answers.filter(answer => answer.status === 201 && !answer.replayed)
  t.strictSame(others, [])
  const duplicates = answers.filter(answer => answer !== first)
  t.strictSame(
    duplicates.map(answer => [answer.status, answer.status === 409 ? answer.headers.get('retry-after') : answer.text]),
    times(19, () => db.store === 'postgres' ? [201, first!.text] : [409, '1'])
  )
  t.equal(await db.count(), 1)
})

testOnEachStore('an expired record is removed, and its key pays again', async (t, db) => {
  const api = await startApp(t, { ...db.env, IDEMPOTENCY_TTL_MS: '1000' })
  const first = await api.pay('k')
  t.equal(await db.records(), 1)
  await until(async () => await db.records() === 0)
  const second = await api.pay('k')
  t.match(second, { status: 201, replayed: false })
  t.not(second.json.paymentId, first.json.paymentId)
  t.equal(await db.count(), 2)
})

testOnEachStore('across the expiry, every answer is the first one or a new payment', async (t, db) => {
  const api = await startApp(t, { ...db.env, IDEMPOTENCY_TTL_MS: '150' })
  const fresh = []
  const stale = []
  while (fresh.length < 6) {
    const sentAt = Date.now()
    const { json, replayed } = await api.pay('k')
    if (json.paymentId !== fresh.at(-1)?.paymentId) fresh.push(json)
    // A request that arrives in time, and finds Redis's record gone, rightly gets the old payment from its operation row.
    else if (!replayed && sentAt > Date.parse(json.createdAt) + 151) stale.push(json)
  }
  t.strictSame(stale, [], 'no expired payment was passed off as a new one')
  t.equal(await db.count(), 6)
  const moments = fresh.map(payment => Date.parse(payment.createdAt))
  t.strictSame(moments.slice(1).filter((moment, index) => moment - moments[index]! < 149), [], 'none came early')
})

testOnEachStore('a first attempt that fails leaves no record, and a corrected retry succeeds at once', async (t, db) => {
  const api = await startApp(t, db.env)
  await db.sql('ALTER TABLE payments ADD CONSTRAINT secret_rule CHECK (recipient <> \'ACME\')')
  const failed = await api.pay('k')
  t.match(failed, { status: 500, json: { error: db.store === 'postgres' ? 'idempotency_commit_failed' : 'internal_error' } })
  t.match(failed.headers.get('content-type'), 'application/problem+json')
  t.notMatch(failed.text, /secret_rule|constraint|23514/)
  t.strictSame([await db.records(), await db.count(), await db.count('operations')], [0, 0, 0])

  t.match(await api.pay('k', { ...acme, recipient: 'ACME Ltd' }), { status: 201, replayed: false })
  t.equal(await db.count(), 1)
})

for (const table of ['payments', 'refunds']) {
  testOnEachStore(`a process killed between its INSERT into ${table} and storing the answer leaves one row`, async (t, db) => {
    const env = { ...db.env, IDEMPOTENCY_LEASE_MS: '1000' }
    const [doomed, survivor] = await Promise.all([startProcess(t, env), startApp(t, env)])
    const [path, body] = table === 'payments'
      ? ['/payments', acme]
      : [`/payments/${(await survivor.pay('payment')).json.paymentId}/refunds`, { amount: acme.amount }]

    const gate = await db.gate(table)
    const lost = t.rejects(doomed.post(path, 'k', body))
    await gate.reached()
    await doomed.stop('SIGKILL')
    await lost
    await gate.open()
    // Outside a transaction, the INSERT commits although its process is gone.
    if (db.store === 'redis') await until(async () => await db.count(table) === 1)

    const retry = await settled(() => survivor.post(path, 'k', body))
    t.equal(retry.status, 201)
    t.strictSame(await db.sql(`SELECT id FROM ${table}`), [{ id: retry.json.refundId ?? retry.json.paymentId }])
    t.hasStrict(await survivor.post(path, 'k', body), { replayed: true, text: retry.text })
  })
}

testOnEachStore('a handler several times slower than the lease pays once and stores its answer', async (t, db) => {
  const env = { ...db.env, IDEMPOTENCY_LEASE_MS: '1000', IDEMPOTENCY_WAIT_MS: '0' }
  const [slow, other] = await Promise.all([startApp(t, env), startApp(t, env)])
  const { paymentId } = (await slow.pay('payment')).json
  const gate = await db.gate('refunds')
  const running = slow.refund(paymentId, 'k', 1)
  await gate.reached()

  const statuses = new Set()
  for (const end = Date.now() + 3500; Date.now() < end; await sleep(100)) statuses.add((await other.refund(paymentId, 'k', 1)).status)
  t.strictSame([...statuses], [409])

  await gate.open()
  const first = await running
  t.equal(first.status, 201)
  t.hasStrict(await other.refund(paymentId, 'k', 1), { replayed: true, text: first.text })
  t.equal(await db.count('refunds'), 1)
})
