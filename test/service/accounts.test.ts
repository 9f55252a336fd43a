import { asRead } from './client.js'
import { startApp, startProcess, testOnEachStore } from './harness.js'

const API_KEYS = 'alice:alice-old, alice:alice:new, bob:bob-secret'

testOnEachStore('keys, payments and refunds belong to an account', async (t, db) => {
  const api = await startApp(t, { ...db.env, API_KEYS })
  const [alice, bob] = [api.as('alice-old'), api.as('bob-secret')]
  const hers = await alice.pay('k')
  const his = await bob.pay('k')
  t.match(his, { status: 201, replayed: false })
  t.not(his.json.paymentId, hers.json.paymentId)
  t.hasStrict(await api.as('alice:new').pay('k'), { replayed: true, text: hers.text }, 'a rotated secret is the same caller')

  const { paymentId } = hers.json
  const absent = await bob.send('/payments/00000000-0000-4000-8000-000000000000')
  t.equal(absent.status, 404)
  for (const answer of [
    await bob.send(`/payments/${paymentId}`),
    await bob.send(`/payments/${paymentId}/refunds`),
    await bob.refund(paymentId, 'r', 1),
    await bob.send('/payments/not-an-id%00')
  ]) t.hasStrict(answer, { status: 404, text: absent.text })
  t.strictSame((await bob.send('/payments')).json.data, [asRead(his)])
  t.equal((await bob.send(`/payments?cursor=${paymentId}`)).status, 400)
  t.strictSame([await db.count(), await db.count('refunds')], [2, 0])
})

testOnEachStore('without a valid secret there is a 401 and no replay, and no secret is logged', async (t, db) => {
  const api = await startProcess(t, { ...db.env, API_KEYS })
  await api.as('alice-old').pay('k')
  for (const stranger of [api, api.as('alice-ol'), api.as('alice'), api.as('alice:alice-old')]) {
    for (const answer of [await stranger.pay('k'), await stranger.pay(undefined), await stranger.send('/payments')]) {
      t.match([answer.status, answer.json.error, answer.headers.get('www-authenticate')], [401, 'unauthorized', 'Bearer'])
    }
  }
  t.equal((await api.send('/payments', { headers: { authorization: 'bearer  bob-secret' } })).status, 200)
  for (const path of ['/health', '/ready', '/metrics', '/docs', '/docs/json', '/docs/static/swagger-ui.css']) t.equal((await api.send(path)).status, 200, path)

  await api.stop('SIGTERM')
  t.match(api.log.join(), /"statusCode":401/)
  t.notMatch(api.log.join(), /alice-ol|bob-secret/)
})
