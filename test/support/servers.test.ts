import { Redis } from 'ioredis'
import pg from 'pg'
import t from 'tap'
import { startFaultProxy } from './fault-proxy.js'
import { postgresDatabase, redisDatabase, startPostgres, startRedis } from './servers.js'

async function query (url, sql) {
  const client = new pg.Client(url)
  await client.connect()
  return await client.query(sql).finally(() => client.end())
}

function redisClient (t, url) {
  const redis = new Redis(url, { retryStrategy: () => 10, maxRetriesPerRequest: null }).on('error', () => {})
  t.teardown(() => redis.disconnect())
  return redis
}

t.test('each test gets a database of its own', async t => {
  await query((await postgresDatabase(t)).url, 'CREATE TABLE mine ()')
  await t.rejects(query((await postgresDatabase(t)).url, 'TABLE mine'), { code: '42P01' })
})

t.test('a private Postgres syncs, and keeps its rows through a crash', async t => {
  const server = await startPostgres()
  t.teardown(server.stop)
  await query(server.url, "CREATE TABLE kept AS SELECT current_setting('fsync') AS fsync")
  await server.restart({ kill: true })
  t.same((await query(server.url, 'TABLE kept')).rows, [{ fsync: 'on' }])
})

t.test('a private Redis takes arguments, and comes back on its port', async t => {
  const server = await startRedis({ args: ['--appendonly', 'yes', '--appendfsync', 'always'] })
  t.teardown(server.stop)
  const redis = redisClient(t, server.url)
  await redis.set('kept', 'yes')
  await server.restart({ kill: true })
  t.equal(await redis.get('kept'), 'yes')
})

t.test('the proxy loses a reply after the server has acted, and delays a request before it has', async t => {
  const { url } = await redisDatabase(t)
  const proxy = await startFaultProxy(url)
  t.teardown(proxy.close)
  const redis = redisClient(t, proxy.url)

  proxy.loseReply(/incr/)
  t.equal(await redis.incr('count'), 2, 'the client sent it again')

  const delayed = proxy.delayRequest(/incr/)
  const late = redis.incr('count')
  const deliver = await delayed
  t.equal(await redisClient(t, url).get('count'), '2')
  deliver()
  t.equal(await late, 3)
})
