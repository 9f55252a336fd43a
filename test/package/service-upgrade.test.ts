// The released service writes the data, and today's service opens it.
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import t from 'tap'
import { schemaPath } from '../../deploy/schema.js'
import { acme, asRead, settled } from '../service/client.js'
import { backend, startApp, startProcess } from '../service/harness.js'
import { redisClient } from '../support/clients.js'
import { redisDatabase } from '../support/servers.js'
import { tempFolder } from './new-app.js'
import { checkOutRelease } from './release.js'

const WITHDRAWN = { status: 400, json: { error: 'invalid_request', detail: /BGN has been withdrawn/ } }
const inLevs = { ...acme, currency: 'BGN' }
const slow = { timeout: 240_000 }

t.setTimeout(600_000)
const dataDirs = tempFolder(t)
let release: string
t.before(async () => { release = join(await checkOutRelease(t), '../../server.ts') })

for (const database of ['server', 'embedded']) {
  for (const store of ['postgres', 'redis'] as const) {
    t.test(`${database} database, ${store} store`, slow, async t => {
      const REDIS_URL = store === 'redis' ? (await redisDatabase(t)).url : undefined
      const place = database === 'server' ? (await backend(t, 'postgres')).env : { DATA_DIR: join(dataDirs, store) }
      const env = { ...place, IDEMPOTENCY_STORE: store, REDIS_URL }

      const old = await startProcess(t, env, release)
      const [dollars, levs] = [await settled(() => old.pay('dollars')), await settled(() => old.pay('levs', inLevs))]
      const { paymentId } = levs.json
      const refund = await settled(() => old.refund(paymentId, 'refund', 10))
      t.strictSame([dollars.status, levs.status, refund.status], [201, 201, 201])
      await old.stop('SIGKILL')

      const api = await startApp(t, env)
      async function assertRetries (replayed: boolean) {
        t.hasStrict(await api.pay('dollars'), { status: 201, replayed, text: dollars.text })
        t.hasStrict(await api.pay('levs', inLevs), { status: 201, replayed, text: levs.text })
        t.hasStrict(await api.refund(paymentId, 'refund', 10), { status: 201, replayed, text: refund.text })
      }
      await assertRetries(true)
      if (REDIS_URL !== undefined) {
        const redis = redisClient(t, REDIS_URL)
        await redis.flushall()
        t.match(await api.pay('levs', { ...inLevs, amount: 1 }), WITHDRAWN, 'a changed request does not get the payment')
        await assertRetries(false)

        await redis.flushall()
        await api.app.pg.query("UPDATE operations SET expires_at = now() - interval '1 minute'")
        t.match(await api.pay('levs', inLevs), WITHDRAWN, 'under an expired key it is a new payment')
      }

      t.match(await api.pay('new', inLevs), WITHDRAWN)
      t.equal((await api.refund(paymentId, 'rest', 39.9)).status, 201)
      t.strictSame((await api.send('/payments')).json.data, [asRead(levs, 49.9), asRead(dollars)])
      const referenced = await api.pay('new', { ...acme, reference: 'order-1' })
      t.strictSame((await api.send('/payments?reference=order-1')).json.data, [asRead(referenced)])
    })
  }
}

t.test('a running release keeps serving after schema.sql is applied, but does not start again', slow, async t => {
  const db = await backend(t, 'postgres')
  const old = await startProcess(t, db.env, release)
  t.equal((await old.pay('before')).status, 201)
  await db.sql(readFileSync(schemaPath, 'utf8'))

  const after = await old.pay('after')
  t.equal((await old.refund(after.json.paymentId, 'refund', 1)).status, 201)
  t.hasStrict(await (await startApp(t, db.env)).pay('after'), { status: 201, replayed: true, text: after.text })
  await t.rejects(startProcess(t, db.env, release), /its schema is at version 2/)
})
