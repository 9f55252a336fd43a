// After many replays in a row, a request is looked up before it is claimed. It must get the answer that it otherwise would.
import t from 'tap'
import { freshStore, STORES } from '../integration/stores.js'
import { assertProblem, assertReplay, gate, pay, serve, slowStore } from './harness.js'

const RUN_LENGTH = 33

async function replayMany (send) {
  for (let i = 0; i < RUN_LENGTH; i++) await send()
}

t.test('a run of replays claims nothing, and the next new request ends it', async t => {
  const calls = []
  const store = slowStore({ claim: () => calls.push('claim'), read: () => calls.push('read') })
  const { send } = await serve(t, { plugin: { store } })
  const callsOf = async (sending?) => {
    calls.length = 0
    await send(sending)
    return [...calls]
  }
  await send()
  t.strictSame(await callsOf(), ['claim'])
  await replayMany(send)
  t.strictSame(await callsOf(), ['read'])
  t.strictSame(await callsOf({ key: 'new' }), ['read', 'claim'])
  t.strictSame(await callsOf({ key: 'newer' }), ['claim'])

  await replayMany(() => send({ body: '{ "amount": 10 }' }))
  t.strictSame(await callsOf(), ['claim'], 'replays with other bytes would each need both calls, so they do not count')
})

for (const kind of STORES) {
  t.test(`${kind}: each kind of request, straight after a run of replays`, async t => {
    const { store } = await freshStore(t, kind)
    const held = gate()
    const { app, key, send, runs } = await serve(t, {
      plugin: { store, waitMs: 0, timeoutMs: 20_000 },
      handler: async (request, reply, run) => request.body.holds ? held.pass().then(() => 'done') : pay(request, reply, run)
    })
    const afterRun = (sending?) => replayMany(send).then(() => send(sending))
    const first = await send()
    assertReplay(t, await afterRun(), first)
    assertReplay(t, await afterRun({ body: '{ "amount": 10.0 }' }), first, 'so does an equal request with other bytes')
    assertProblem(t, await afterRun({ body: { amount: 11 } }), 422, 'idempotency_key_reused', 'another body')
    assertProblem(t, await afterRun({ headers: { 'x-tenant': 'b' } }), 422, 'idempotency_key_reused', 'another caller')
    t.equal((await afterRun({ key: 'huge', body: '{"amount":1e400}' })).status, 400, 'a body with no fingerprint')
    t.equal(await app.idempotency.inspect({ key: 'huge' }), null, 'which leaves no record')

    const slow = { key: 'slow', body: { holds: true } }
    const running = afterRun(slow)
    await held.reached
    t.equal((await afterRun(slow)).status, 409, 'a duplicate of a running request')
    held.open()
    await running
    t.equal(runs(), 2)
    t.match(await app.idempotency.inspect({ key }), { state: 'completed' })
  })
}

t.test('a lookup that fails is a 503, and runs nothing', async t => {
  let isDown = false
  const store = slowStore({ read: () => { if (isDown) throw new Error('down') } })
  const { send, runs } = await serve(t, { plugin: { store } })
  await replayMany(send)
  isDown = true
  t.equal((await send({ key: 'new' })).status, 503)
  isDown = false
  t.equal((await send({ key: 'new' })).status, 201)
  t.equal(runs(), 2)
})
