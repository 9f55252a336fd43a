import { setTimeout as sleep } from 'node:timers/promises'
import Fastify from 'fastify'
import t from 'tap'
import { idempotencyPlugin } from '../../lib/index.js'
import { freshStore } from '../integration/stores.js'
import { gate } from '../plugin/harness.js'
import { until } from '../support/until.js'

const JOB = { name: 'order.created', scope: null }

t.test('postgres', async t => {
  const { store } = await freshStore(t, 'postgres')
  const start = async () => await Fastify().register(idempotencyPlugin, { store, timeoutMs: 20_000 })
  const other = await start()
  t.teardown(() => other.close())

  t.test('a busy consumer that stops only in onClose does not keep the app open', async t => {
    const app = await start()
    let isStopped = false
    let isClosed = false
    t.teardown(() => { isStopped = true })
    app.addHook('onClose', async () => { isStopped = true })
    await app.ready()

    const begun = []
    async function consume (key: number) {
      if (isStopped) return
      await app.idempotency.run({ ...JOB, key }, async () => {
        begun.push(key)
        // The next job arrives before this one ends.
        consume(key + 1)
        await sleep(10)
      }).catch(error => t.equal(error.code, 'idempotency_store_unavailable'))
    }
    consume(0)
    await until(() => begun.length > 2)
    app.close().then(() => { isClosed = true })
    await until(() => isClosed, 5000)
    const reports = await Promise.all(begun.map(key => other.idempotency.inspect({ ...JOB, key })))
    t.same(new Set(reports.map(({ state }) => state)), new Set(['completed']))
  })

  t.test('work that is running may still call run', async t => {
    const app = await start()
    const held = gate()
    const outer = app.idempotency.run({ ...JOB, key: 'outer' }, async () => {
      await held.pass()
      return (await app.idempotency.run({ ...JOB, key: 'inner' }, () => 1)).value
    })
    await held.reached
    setTimeout(held.open, 100)
    await app.close()
    t.equal((await outer).value, 1)
  })

  t.test('a call that waits for another instance does not keep the app open', async t => {
    const app = await start()
    const held = gate()
    t.teardown(held.open)
    other.idempotency.run({ ...JOB, key: 'daily' }, held.pass)
    await held.reached
    const waiting = app.idempotency.run({ ...JOB, key: 'daily', waitMs: 3_600_000 }, () => {}).catch(error => error.code)
    let isClosed = false
    app.close().then(() => { isClosed = true })
    await until(() => isClosed, 5000)
    t.equal(await waiting, 'idempotency_key_in_progress')
  })
})
