import { execFile } from 'node:child_process'
import { randomBytes } from 'node:crypto'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join, resolve } from 'node:path'
import { Cluster } from 'ioredis'
import t from 'tap'
import { bin } from '../../package.json'
import { postgresMigrationSql, redisStore } from '../../lib/index.js'
import { countRows, pgPool, redisClient } from '../support/clients.js'
import { startFaultProxy } from '../support/fault-proxy.js'
import { freePort } from '../support/ports.js'
import { postgresDatabase, startRedis } from '../support/servers.js'
import { until } from '../support/until.js'
import { freshStore, SERVER_STORES, storeAt } from './stores.js'
import { troubledApp } from './troubled-app.js'

const root = resolve(__dirname, '../..')
const elsewhere = mkdtempSync(join(tmpdir(), 'idempotency-cli-'))
t.teardown(() => rmSync(elsewhere, { recursive: true }))

/** Runs the built program, with no variables but those given. */
function cli (args: string[], env = {}, cwd = root) {
  return new Promise<{ code: unknown, out: string, err: string }>(resolve => {
    execFile(process.execPath, [join(root, bin['fastify-idempotency-key']), ...args], { env, cwd, timeout: 30_000 }, (error, out, err) => {
      resolve({ code: error === null ? 0 : error.code, out, err })
    })
  })
}

for (const kind of SERVER_STORES) {
  t.test(kind, async t => {
    const options = kind === 'redis' ? { prefix: 'pay[1]:' } : { table: 'keys', schema: 'pay' }
    const { url, store } = await freshStore(t, kind, options)
    const { app, pay, hold, abandon, runs } = await troubledApp(t, { store, scope: request => request.headers.account as string })
    const names = Object.entries(options).map(([name, value]) => `--${name}=${value}`)
    const run = (...args: string[]) => cli([...args, ...names], { [kind === 'redis' ? 'REDIS_URL' : 'DATABASE_URL']: url })
    const acme = { headers: { account: 'acme' } }

    const finish = await hold('live', acme)
    for (const key of ['one', 'two', 'three']) await abandon(key, acme)
    const reports = (await run('list')).out.trim().split('\n').map(line => JSON.parse(line))
    t.same(reports.map(({ key }) => key).sort(), ['one', 'three', 'two'])
    const one = reports.find(({ key }) => key === 'one')
    t.same(JSON.parse((await run('inspect', 'one', '--scope', 'acme')).out), one)
    t.match(await run('inspect', 'one'), { code: 3, out: /^null\n$/, err: /--scope with the exact text.*--id/ })

    for (const args of [['release'], ['settle', '--status', '402']]) {
      t.match(await run(...args, 'live', '--scope', 'acme'), { code: 3, out: '{"changed":false,"state":"running"}', err: /live owner/ })
    }
    t.equal((await finish()).statusCode, 201, 'the live owner was not disturbed')

    t.has(await run('release', '--id', one.id), { code: 0, out: '{"changed":true}\n', err: '' })
    t.has((await pay('one', acme)).json(), { run: 2 })

    const body = '{"id": 12345678901234567890, "to": "Zoë"}'
    writeFileSync(join(elsewhere, 'body.json'), `\ufeff${body}`)
    t.has(await run('settle', 'two', '--scope=acme', '--status=201', '--header', 'Location: /a:b', '--body-file', join(elsewhere, 'body.json')), { code: 0 })
    t.has(await pay('two', acme), { statusCode: 201, body, headers: { location: '/a:b', 'content-type': 'application/json; charset=utf-8' } })
    t.has(await run('settle', 'three', '--scope=acme', '--status=402', '--header', 'Content-Type: text/plain', '--body', 'No.'), { code: 0 })
    t.has(await pay('three', acme), { statusCode: 402, body: 'No.', headers: { 'content-type': 'text/plain' } })
    t.equal(runs('two') + runs('three'), 2)
    t.same(await run('list'), { code: 0, out: '', err: '' })

    await t.test('keys made by run, with whole reports that are safe to print', async t => {
      const note = 'Zoë \u001b[2J\u009b2J\u202e\u2028\u{e0041}'
      const job = { name: 'order.placed', key: '1042', scope: null }
      const fail = async ({ step }) => {
        await step('charge', () => ({ note }))
        throw new Error('lost')
      }
      await t.rejects(app.idempotency.run(job, fail))
      await t.rejects(app.idempotency.run({ ...job, scope: 'acme', onFailure: 'release' }, fail))

      const { out } = await run('list')
      t.match(out, /^[ -~ë]+\n$/)
      t.match(JSON.parse(out), { key: '1042', state: 'abandoned', method: 'run', route: 'order.placed', startedAt: /^20.*Z$/ })
      t.same(JSON.parse(out).stepResults, { charge: { note } })
      t.same((await run('list', '--all')).out.trim().split('\n').map(line => JSON.parse(line).state).sort(), ['abandoned', 'released'])
      t.match(await run('inspect', '1042', '--name', job.name, '--scope', 'acme'), { code: 0, out: '"released"' })
      t.has(await run('settle', '1042', '--name', job.name, '--status', '200', '--body', '{"id":7}'), { code: 0 })
      t.same(await app.idempotency.run(job, fail), { value: { id: 7 }, replayed: true })
    })

    await t.test('a silent or absent server ends it with 1, and the password is not shown', async t => {
      const proxy = await startFaultProxy(url)
      t.teardown(() => proxy.close())
      const secretUrl = Object.assign(new URL(proxy.url), { password: 'hunter2' }).href
      for (const [fault, message] of [['hang', /within 300 ms|timeout/], ['refuse', /ECONNREFUSED/]] as const) {
        await proxy[fault]()
        const result = await cli(['list', '--url', secretUrl, '--timeout-ms', fault === 'hang' ? '300' : '10000'])
        t.match(result, { code: 1, out: /^$/, err: message })
        t.notMatch(result.err, 'hunter2')
      }
    })

    t.match(await cli(['list', '--url', url], {}, elsewhere), { code: 2, err: `npm install ${kind === 'redis' ? 'ioredis' : 'pg'}` })
  })
}

t.test('only migrate runs DDL, and an app without those rights can then start', async t => {
  const { url } = await postgresDatabase(t)
  const pool = pgPool(t, url)
  t.match(await cli(['list', '--url', url]), { code: 1, err: /npx fastify-idempotency-key migrate/ })
  t.equal(await countRows(pool, "pg_tables WHERE tablename = 'idempotency_keys'"), 0)
  for (let i = 0; i < 2; i++) t.has(await cli(['migrate'], { DATABASE_URL: url, REDIS_URL: 'redis://127.0.0.1:1' }), { code: 0, err: '' })

  const role = `app_${randomBytes(6).toString('hex')}`
  await pool.query(`CREATE ROLE ${role} LOGIN PASSWORD 'secret'; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO ${role}`)
  const limitedUrl = Object.assign(new URL(url), { username: role, password: 'secret' }).href
  const { pay } = await troubledApp(t, { store: storeAt(t, limitedUrl, { migrate: false, reapIntervalMs: 0 }), ttlMs: 1, leaseMs: 1000 })
  t.equal((await pay('expiring')).statusCode, 201)
  t.match(await cli(['migrate', '--url', limitedUrl, '--schema', 'other']), { code: 1, err: /permission denied/ })

  await until(() => countRows(pool, 'idempotency_keys WHERE greatest(reap_after, expires_at) < now()'))
  t.has(await cli(['list', '--url', limitedUrl]), { code: 0 })
  t.equal(await countRows(pool, 'idempotency_keys'), 1, 'the expired row is left for the app to reap')
})

t.test('the command that an error advises prepares the table that was asked for', async t => {
  const env = { DATABASE_URL: (await postgresDatabase(t)).url }
  const list = ['list', '--table', 'Order-keys', '--schema', 'billing']
  const [, advice] = /run: npx fastify-idempotency-key (.*)/i.exec((await cli(list, env)).err)
  t.has(await cli(advice.split(' '), env), { code: 0 })
  t.same(await cli(list, env), { code: 0, out: '', err: '' })
})

t.test('a record that needs encryption keys names their variable', async t => {
  const { url, store } = await freshStore(t, 'postgres')
  const { pay } = await troubledApp(t, { store, encryptionKeys: [randomBytes(32)] })
  await pay('secret')
  for (const keys of ['', randomBytes(32).toString('base64')]) {
    const env = { DATABASE_URL: url, IDEMPOTENCY_ENCRYPTION_KEYS: keys }
    t.match(await cli(['inspect', 'secret'], env), { code: 1, err: /Set IDEMPOTENCY_ENCRYPTION_KEYS/ })
  }
})

t.test('migrate --print needs no server and no driver', async t => {
  t.same(await cli(['migrate', '--print', '--table', 'keys'], {}, elsewhere), { code: 0, out: postgresMigrationSql({ table: 'keys' }), err: '' })
})

t.test('a Redis that evicts is let in; a wrong password or database is not', async t => {
  const server = await startRedis({ args: ['--requirepass', 'right', '--maxmemory', '50mb', '--maxmemory-policy', 'allkeys-lru'] })
  t.teardown(server.stop)
  const urlWith = (password: string) => `redis://:${password}@127.0.0.1:${server.port}`
  t.has(await cli(['list', '--store', 'redis'], { REDIS_URL: urlWith('right'), DATABASE_URL: 'postgres://127.0.0.1:1' }), { code: 0 })
  t.match(await cli(['list', '--url', urlWith('hunter2')]), { code: 1, err: /^(?!.*hunter2).*WRONGPASS/s })
  t.match(await cli(['list', '--url', `${urlWith('right')}/99`]), { code: 1, err: /out of range/ })
})

t.test('--cluster', async t => {
  const server = await startRedis({ args: ['--cluster-enabled', 'yes', '--cluster-announce-ip', '127.0.0.1', '--cluster-port', `${await freePort()}`] })
  t.teardown(server.stop)
  const node = redisClient(t, server.url)
  await node.call('CLUSTER', 'ADDSLOTSRANGE', 0, 16383)
  await until(async () => (await node.cluster('INFO')).includes('cluster_state:ok'))
  const cluster = new Cluster([server.url], { natMap: () => ({ host: '127.0.0.1', port: server.port }) })
  t.teardown(() => cluster.disconnect())
  const { abandon } = await troubledApp(t, { store: redisStore(cluster) })
  for (const key of ['a', 'b']) await abandon(key)
  t.match(await cli(['list', '--url', server.url, '--cluster']), { code: 0, out: /^(.*"abandoned".*\n){2}$/ })
  t.match(await cli(['list', '--url', server.url]), { code: 2, err: /--cluster/ })
})

t.test('bad usage ends it with 2 and names the cause, before anything connects', async t => {
  const pgUrl = 'postgres://user:hunter2@127.0.0.1:1/db'
  const redisUrl = 'redis://:hunter2@127.0.0.1:1'
  const cases: Array<[string[], RegExp, object?]> = [
    [[], /begin with a command/],
    [[pgUrl], /begin with a command/],
    [['list', pgUrl], /goes in --url/],
    [['list', `--url:${pgUrl}`], /Unknown option/],
    [['list'], /DATABASE_URL or REDIS_URL/, {}],
    [['list'], /both set/, { DATABASE_URL: pgUrl, REDIS_URL: redisUrl }],
    [['list', '--url', 'user:hunter2@127.0.0.1'], /needs a postgres:\/\/ or redis:\/\/ URL/],
    [['list', '--url', 'redis://:hunter2@127.0.0.1:port'], /Invalid URL/],
    [['list', '--prefix', 'a'], /--prefix does not apply/],
    [['list', '--table', 'a;b'], /"table"/],
    [['migrate', '--url', redisUrl], /needs a postgres/],
    [['release', 'a', '--print'], /Unknown option '--print'/],
    [['release'], /takes either a key/],
    [['release', '--id', 'a', '--scope', 'b'], /takes either a key/],
    [['release', '--id', 'a', '--name', 'b'], /takes either a key/],
    [['settle', 'a'], /needs --status/],
    [['settle', 'a', '--status', 'ok'], /--status must/],
    [['settle', 'a', '--status', '200', '--body', '{id: 1}'], /not JSON/],
    [['settle', 'a', '--status', '200', '--header', 'Location'], /Name: value/]
  ]
  for (const [args, message, env = { DATABASE_URL: pgUrl }] of cases) {
    const result = await cli(args, env)
    t.match(result, { code: 2, out: /^$/, err: message }, args.join(' '))
    t.notMatch(result.err, 'hunter2')
  }
  t.match(await cli(['settle', '--help']), { code: 0, out: /^Usage/ })
})
