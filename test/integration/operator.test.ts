import t from 'tap'
import { freshStore, STORES } from './stores.js'
import { troubledApp } from './troubled-app.js'
import { until } from '../support/until.js'

async function listed (app) {
  const reports = []
  for await (const report of app.idempotency.listAbandoned()) reports.push(report)
  return reports
}

for (const kind of STORES) {
  t.test(kind, async t => {
    const { store } = await freshStore(t, kind)
    const { app, pay, hold, abandon, runs } = await troubledApp(t, { store })
    // Another instance knows of an owner only what the store says.
    const { app: elsewhere } = await troubledApp(t, { store })
    const operator = elsewhere.idempotency

    await t.test('inspect and listAbandoned tell the states apart', async t => {
      await pay('done')
      const finish = await hold('live')
      await abandon('a@b%c')
      t.equal(await operator.inspect({ key: 'unknown' }), null)
      t.has(await operator.inspect({ key: 'done' }), { state: 'completed', statusCode: 201 })
      t.has(await operator.inspect({ key: 'live' }), { state: 'running' })
      const reports = await listed(elsewhere)
      t.match(reports, { length: 1, 0: { key: 'a@b%c', state: 'abandoned', steps: [], operationId: /^[\da-f-]{36}$/ } })
      t.same(await operator.inspect({ id: reports[0].id }), reports[0])
      await finish()
    })

    await t.test('a live owner and a stored answer cannot be disturbed', async t => {
      const finish = await hold('owned')
      for (const state of ['running', 'completed']) {
        for (const { idempotency } of [app, elsewhere]) {
          t.same(await idempotency.release({ key: 'owned' }), { changed: false, state })
          t.same(await idempotency.settle({ key: 'owned' }, { statusCode: 402 }), { changed: false, state })
        }
        t.equal((await finish()).statusCode, 201)
      }
      t.has((await pay('owned')).json(), { run: 1 })
      t.same(await operator.settle({ key: 'unknown' }, { statusCode: 200 }), { changed: false, state: 'missing' })
    })

    await t.test('an owner that renews between the operator\'s read and its write keeps the key', async t => {
      await abandon('revived')
      const { read } = store
      store.read = async id => {
        store.read = read
        const record = await store.read(id)
        await store.renew({ id, token: (record as any).token, leaseMs: 60_000, ttlMs: 86_400_000 })
        return record
      }
      t.same(await operator.release({ key: 'revived' }), { changed: false, state: 'running' })
    })

    await t.test('an owner here that is still saving its answer keeps the key past its lease', async t => {
      const { complete } = store
      store.complete = () => Promise.reject(new Error('the store is down'))
      t.equal((await pay('saving', { route: 'brief' })).statusCode, 201)
      await until(async () => (await operator.inspect({ key: 'saving' })).state === 'abandoned')
      t.same(await app.idempotency.release({ key: 'saving' }), { changed: false, state: 'running' })
      store.complete = complete
      t.has((await pay('saving')).json(), { run: 1 })
    })

    await t.test('release lets a retry run', async t => {
      await abandon('released')
      t.equal((await pay('released')).json().error, 'idempotency_outcome_unknown')
      t.same(await operator.release({ key: 'released' }), { changed: true })
      t.has((await pay('released')).json(), { run: 2 })
    })

    await t.test('settle gives retries the known answer, and fences out the old owner', async t => {
      const finish = await abandon('settled')
      const known = { statusCode: 202, headers: { Location: '/payments/7', 'Set-Cookie': 'a=b' }, body: { id: 7 } }
      t.same(await operator.settle({ key: 'settled' }, known), { changed: true })
      for (const answer of [await finish(), await pay('settled')]) {
        t.has(answer, { statusCode: 202, body: '{"id":7}', headers: { location: '/payments/7', 'idempotent-replayed': 'true', 'set-cookie': undefined } })
      }
      t.equal((await pay('settled', { payload: { amount: 11 } })).statusCode, 422)
      t.equal(runs('settled'), 1)
    })

    await t.test('settle keeps bytes, for as long as it is told', async t => {
      await abandon('bytes')
      await operator.settle({ key: 'bytes' }, { statusCode: 200, body: Uint8Array.of(0, 255) })
      t.same([...(await pay('bytes')).rawPayload], [0, 255])
      await abandon('brief')
      t.same(await operator.settle({ key: 'brief' }, { statusCode: 204 }, { ttlMs: 1 }), { changed: true })
      await t.resolves(until(async () => await operator.inspect({ key: 'brief' }) === null))
    })

    await t.test('of operators who race, one wins', async t => {
      await abandon('raced')
      const results = await Promise.all([200, 201, 202, 203].map(statusCode => operator.settle({ key: 'raced' }, { statusCode })))
      t.equal(results.filter(({ changed }) => changed).length, 1)
      t.equal((await pay('raced')).statusCode, 200 + results.findIndex(({ changed }) => changed))
    })

    await t.test('a scope names one caller\'s key', async t => {
      const scoped = await troubledApp(t, { store, scope: request => request.headers.account as string })
      for (const account of ['1', '2']) await scoped.abandon('shared', { headers: { account } })
      t.equal(await operator.inspect({ key: 'shared' }), null)
      t.same(await operator.release({ key: 'shared', scope: 1 }), { changed: true })
      t.has(await operator.inspect({ key: 'shared', scope: '2' }), { state: 'abandoned' })
    })

    await t.test('bad arguments are named, and change nothing', async t => {
      const key = 'untouched'
      await abandon(key)
      await t.rejects(operator.release(key as never), /name a key as/)
      await t.rejects(operator.release({ key: ' ' }), /"key" is not valid/)
      await t.rejects(operator.release({ key, scope: '' }), /"scope" must/)
      await t.rejects(operator.settle({ key }, undefined), /"statusCode" must/)
      await t.rejects(operator.settle({ key }, { statusCode: 200, headers: { location: 'a\r\nb' } }), /location/)
      await t.rejects(operator.settle({ key }, { statusCode: 200, headers: { location: undefined } }), /location/)
      await t.rejects(operator.settle({ key }, { statusCode: 200 }, { ttlMs: 0 }), /"ttlMs" must/)
      t.has(await operator.inspect({ key }), { state: 'abandoned' })
    })
  })
}
