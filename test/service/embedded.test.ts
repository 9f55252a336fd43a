import { existsSync, mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import t from 'tap'
import { spawnService } from '../../demo/service-process.js'
import { redisDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { acme, settled, times } from './client.js'
import { startApp, startProcess } from './harness.js'

const folder = mkdtempSync(join(tmpdir(), 'embedded-'))
t.teardown(() => rmSync(folder, { recursive: true }))

// Creating a database is slow, so the tests share one. Its path is longer than a Unix socket's may be.
const env = { DATA_DIR: join(folder, 'données de paiement '.repeat(8), 'data'), IDEMPOTENCY_LEASE_MS: '1000' }
const slow = { timeout: 120_000 }

t.test('SIGKILL, during the first start or under load, loses nothing and blocks no restart', slow, async t => {
  const unborn = spawnService(env)
  t.teardown(() => unborn.stop('SIGKILL'))
  const died = t.rejects(unborn.listening)
  await until(() => existsSync(join(env.DATA_DIR, 'postgres.new', 'base')), 60_000)
  await unborn.stop('SIGKILL')
  await died

  const doomed = await startProcess(t, env)
  await t.rejects(startProcess(t, env), /code 1: Cannot use DATA_DIR.*another process/)
  const answered = new Map<number, string>()
  await Promise.allSettled(times(60, async index => {
    answered.set(index, (await doomed.pay(`k${index}`)).text)
    if (answered.size === 10) await doomed.stop('SIGKILL')
  }))

  const api = await startProcess(t, env)
  const retries = await Promise.all(times(60, index => settled(() => api.pay(`k${index}`))))
  for (const [index, text] of answered) t.hasStrict(retries[index], { replayed: true, text })
  const stored = (await api.send('/payments?limit=100')).json.data.map((payment: any) => payment.paymentId)
  t.strictSame(stored.sort(), retries.map(answer => answer.json.paymentId).sort())
  t.equal(await api.stop('SIGTERM'), 0)
})

for (const store of ['postgres', 'redis']) {
  t.test(`${store}: duplicates and racing refunds share the one session`, slow, async t => {
    const servers = () => process.getActiveResourcesInfo().filter(type => type === 'TCPServerWrap').length
    const REDIS_URL = store === 'redis' ? (await redisDatabase(t)).url : undefined
    const before = servers()
    const api = await startApp(t, { ...env, IDEMPOTENCY_LEASE_MS: '', IDEMPOTENCY_STORE: store, REDIS_URL })
    t.equal(servers() - before, 1, 'only HTTP listens')

    const answers = await Promise.all(times(20, () => settled(() => api.pay('p', { ...acme, amount: 100, recipient: store }))))
    t.equal(new Set(answers.map(answer => answer.text)).size, 1)
    const { paymentId } = answers[0]!.json
    const refunds = await Promise.all(times(30, index => settled(() => api.refund(paymentId, `r${index}`, 7))))
    t.strictSame(refunds.map(answer => answer.status).sort(), [...times(14, () => 201), ...times(16, () => 422)])
    t.strictSame((await api.app.pg.query('SELECT refunded FROM payments WHERE recipient = $1', [store])).rows, [{ refunded: '98' }])
  })
}

t.test('a connection cut in mid-transaction hands nothing to the next', slow, async t => {
  const { app } = await startApp(t, env)
  const connection = await app.pg.connect()
  await connection.query('BEGIN; CREATE TABLE uncommitted ()')
  connection.release(true)
  t.strictSame((await app.pg.query('SELECT to_regclass(\'uncommitted\') AS found')).rows, [{ found: null }])
})

t.test('a disk that fills as late as the commit gets 503, and the retry pays', slow, async t => {
  const api = await startApp(t, env)
  await api.app.pg.query(`
    CREATE FUNCTION fill_disk() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
    CREATE CONSTRAINT TRIGGER fill_disk AFTER INSERT ON payments INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fill_disk()`)
  t.equal((await api.pay('full')).status, 503)
  await api.app.pg.query('DROP FUNCTION fill_disk CASCADE')
  t.hasStrict(await settled(() => api.pay('full')), { status: 201, replayed: false })
})
