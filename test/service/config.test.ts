import t from 'tap'
import { loadConfig } from '../../plugins/config.js'
import { freePort } from '../support/ports.js'
import { startRedis } from '../support/servers.js'
import { backend, startApp, startProcess } from './harness.js'

t.test('with nothing set, or set empty, the service is local and embedded', async t => {
  const config = loadConfig({ PORT: '', API_KEYS: ' ', DATABASE_URL: '' })
  t.hasStrict(config, { PORT: 3000, HOST: '127.0.0.1', DATA_DIR: './data', IDEMPOTENCY_STORE: 'postgres', ALLOW_ANONYMOUS: false })
  t.strictSame([config.API_KEYS, config.DATABASE_URL], [[], undefined])
})

t.test('a bad value names its variable and keeps secrets to itself', async t => {
  for (const [name, values] of Object.entries({
    PORT: ['http', '70000', '80.5'],
    LOG_LEVEL: ['loud'],
    DATABASE_URL: ['mysql://user:hunter2@localhost/db'],
    DATABASE_POOL_SIZE: ['0'],
    IDEMPOTENCY_STORE: ['memory'],
    REDIS_URL: ['localhost:6379'],
    IDEMPOTENCY_TTL_MS: ['0', '24h', 'Infinity'],
    IDEMPOTENCY_LEASE_MS: ['-1'],
    IDEMPOTENCY_WAIT_MS: ['soon'],
    API_KEYS: ['hunter2', ':hunter2', 'alice:', 'alice:hunter2,,', 'alice:hunter2,bob:hunter2', 'alice:hunter2 bob:other'],
    ALLOW_ANONYMOUS: ['maybe']
  })) {
    for (const value of values) t.throws(() => loadConfig({ [name]: value }), { message: new RegExp(`^${name} (?!.*hunter2)`, 's') }, `${name}=${value}`)
  }
  t.throws(() => loadConfig({ IDEMPOTENCY_STORE: 'redis' }), /REDIS_URL must be set/)
})

t.test('anonymous access stays on loopback unless it is allowed', async t => {
  for (const HOST of ['localhost', '127.0.0.2', '::1']) t.equal(loadConfig({ HOST }).HOST, HOST)
  for (const HOST of ['0.0.0.0', '::', '192.0.2.1', '127.example.com']) {
    t.throws(() => loadConfig({ HOST, ALLOW_ANONYMOUS: 'false' }), /HOST.*API_KEYS.*ALLOW_ANONYMOUS/)
    t.equal(loadConfig({ HOST, ALLOW_ANONYMOUS: 'true' }).HOST, HOST)
    t.equal(loadConfig({ HOST, API_KEYS: 'a:b' }).HOST, HOST)
  }
})

t.test('a server or port that cannot be used stops start-up, naming the variable', async t => {
  const { env } = await backend(t, 'postgres')
  const closed = `127.0.0.1:${await freePort()}`
  await t.rejects(startApp(t, { DATABASE_URL: `postgres://${closed}/db` }), /DATABASE_URL.*ECONNREFUSED/)
  await t.rejects(startApp(t, { ...env, IDEMPOTENCY_STORE: 'redis', REDIS_URL: `redis://${closed}` }), /REDIS_URL.*ECONNREFUSED/)
  await t.rejects(startApp(t, { DATA_DIR: __filename }), /DATA_DIR/)

  const { port } = new URL((await startApp(t, env)).url)
  await t.rejects(startProcess(t, { ...env, PORT: port }), /code 1: Cannot listen on HOST and PORT.*EADDRINUSE/)
})

t.test('a server that the store refuses stops start-up, naming the variable', async t => {
  const db = await backend(t, 'postgres')
  const evicting = await startRedis({ args: ['--maxmemory', '64mb', '--maxmemory-policy', 'allkeys-lru'] })
  t.teardown(evicting.stop)
  await t.rejects(startProcess(t, { ...db.env, IDEMPOTENCY_STORE: 'redis', REDIS_URL: evicting.url }), /code 1: Cannot keep idempotency keys at REDIS_URL: .*noeviction.*\n$/)

  await db.sql('CREATE TABLE idempotency_keys ()')
  await t.rejects(startProcess(t, db.env), /code 1: Cannot keep idempotency keys at DATABASE_URL: .*was not created by.*\n$/)
})
