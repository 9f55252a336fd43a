import { randomBytes } from 'node:crypto'
import t from 'tap'
import { loadConfig } from '../../plugins/config.js'
import { startApp, testOnEachStore } from './harness.js'

const [oldKey, newKey] = [randomBytes(32).toString('base64'), randomBytes(32).toString('hex')]

testOnEachStore('a payment replays only where IDEMPOTENCY_ENCRYPTION_KEYS has its key', async (t, db) => {
  const start = (keys: string) => startApp(t, { ...db.env, IDEMPOTENCY_ENCRYPTION_KEYS: keys })
  const first = await (await start(oldKey)).pay('k')
  t.equal(first.status, 201)
  t.hasStrict(await (await start(`${newKey}, ${oldKey}`)).pay('k'), { replayed: true, text: first.text })
  for (const keys of [newKey, '']) t.equal((await (await start(keys)).pay('k')).status, 503)
  t.equal(await db.count(), 1)
})

t.test('a bad key names the variable and its position, and is not shown', async t => {
  t.throws(() => loadConfig({ IDEMPOTENCY_ENCRYPTION_KEYS: `${oldKey},hunter2` }), {
    message: /^IDEMPOTENCY_ENCRYPTION_KEYS (?!.*hunter2).*key 2 must be 32 bytes/
  })
})
