import { setImmediate as nextTurn } from 'node:timers/promises'
import t from 'tap'
import { MAX_CONCURRENT_RESUMES } from '../../lib/core/resumer.js'
import { postgresStore } from '../../lib/index.js'
import { countRows, pgPool } from '../support/clients.js'
import { postgresDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { finishOrder, pauseResuming, serveResumable } from './harness.js'

const KEYS = 10_000

t.test('ten thousand abandoned keys drain once each, with bounded concurrency, while requests are served', async t => {
  const pool = pgPool(t, (await postgresDatabase(t)).url)
  const calls = new Map<string, number>()
  const instances = []
  for (let i = 0; i < 2; i++) {
    const store = postgresStore(pool)
    const instance = { goOn: pauseResuming(store), running: 0, most: 0 }
    instances.push(Object.assign(instance, await serveResumable(t, store, {
      idempotency: { leaseMs: 30_000 },
      prepare: app => app.post('/live', async () => 'served'),
      async resume (request, context) {
        calls.set(context.key, (calls.get(context.key) ?? 0) + 1)
        instance.most = Math.max(instance.most, ++instance.running)
        await nextTurn()
        instance.running--
        return finishOrder(request, context)
      }
    })))
  }

  // One request fails for real, and its rows are copied under other keys.
  await instances[0].send({ key: 'first' })
  await pool.query(`
    INSERT INTO idempotency_keys (id, token, fingerprint, journal, lease_until, expires_at, reap_after)
    SELECT n, token, fingerprint, journal, lease_until, expires_at, reap_after FROM idempotency_keys, generate_series(2, ${KEYS}) n;
    INSERT INTO idempotency_keys_resumes (id, route, token, due_at)
    SELECT n, route, token, due_at FROM idempotency_keys_resumes, generate_series(2, ${KEYS}) n`)
  for (const { goOn } of instances) goOn()

  await until(() => calls.size > 0)
  const live = []
  while (calls.size < KEYS && live.length < 50_000) {
    const { text } = await instances[live.length % 2].send({ path: '/live', key: `live-${live.length}` })
    live.push(text)
  }
  await until(async () => await countRows(pool, 'idempotency_keys WHERE answer IS NULL') === 0)
  t.same([calls.size, new Set(calls.values())], [KEYS, new Set([1])])
  t.ok(live.length > 10 && live.every(text => text === 'served'), 'requests were served meanwhile')
  for (const { most } of instances) t.ok(most > 1 && most <= MAX_CONCURRENT_RESUMES, `${most} at one time`)
  await until(async () => await countRows(pool, 'idempotency_keys_resumes') === 0)
})

t.test('looking for due keys never reads the key table', async t => {
  const pool = pgPool(t, (await postgresDatabase(t)).url)
  const store = postgresStore(pool)
  await serveResumable(t, store)
  const blocker = await pool.connect()
  await blocker.query('BEGIN; LOCK idempotency_keys')
  const taken = await store.takeResumes({ route: 'POST /', limit: 1, delayMs: 0 }).finally(() => blocker.query('ROLLBACK'))
  blocker.release()
  t.same(taken, [])
})

t.test('the reaper removes what a route that is gone has left, once its keys are finished', async t => {
  const pool = pgPool(t, (await postgresDatabase(t)).url)
  const store = postgresStore(pool, { reapIntervalMs: 50 })
  pauseResuming(store)
  const { send, app } = await serveResumable(t, store)
  for (const key of ['settled', 'open']) await send({ key })
  await app.idempotency.settle({ key: 'settled' }, { statusCode: 204 })
  await pool.query("UPDATE idempotency_keys_resumes SET due_at = now() - interval '2 hours'")
  await until(async () => await countRows(pool, 'idempotency_keys_resumes') < 2)
  t.same((await pool.query('SELECT id FROM idempotency_keys_resumes')).rows, [{ id: 'open' }])
})
