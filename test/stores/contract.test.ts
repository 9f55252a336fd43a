import t from 'tap'
import { type IdempotencyStore, memoryStore, postgresStore, redisStore } from '../../lib/index.js'
import { storeContract } from '../../lib/testing/index.js'
import { pgPool, redisClient } from '../support/clients.js'
import { assertContract } from '../support/open-store.js'
import { postgresDatabase, redisDatabase } from '../support/servers.js'

const onPostgres = (poolOptions = {}, options = {}) => async t => postgresStore(pgPool(t, (await postgresDatabase(t)).url, poolOptions), options)
const onRedis = (clientOptions = {}, options = {}) => async t => redisStore(redisClient(t, (await redisDatabase(t)).url, clientOptions), options)

const stores = {
  memory: () => memoryStore(),
  Postgres: onPostgres(),
  'Postgres, sharing a pool of one': onPostgres({ max: 1 }, { connections: 0 }),
  'Postgres, pipelined': onPostgres({ pipeline: true }, { connections: 0 }),
  'Postgres, with odd names': onPostgres({}, { schema: '1-Odd', table: 'select' }),
  'Postgres, serializable by default': onPostgres({ options: '-c default_transaction_isolation=serializable' }),
  "Postgres, with the app's own type parsers": onPostgres({ types: { getTypeParser: () => () => 'mangled' } }),
  'Postgres, with binary results': onPostgres({ binary: true }),
  'Postgres, with an index and odd names': onPostgres({}, { indexUnfinished: true, schema: '1-Odd', table: 'select' }),
  Redis: onRedis(),
  'Redis, with an index': onRedis({}, { indexUnfinished: true }),
  'Redis, with prefixes that look like patterns': onRedis({ keyPrefix: 'app[1]:' }, { prefix: '*?\\:' }),
  'Redis, with numbers as strings': onRedis({ stringNumbers: true }),
  'Redis, auto-pipelined': onRedis({ enableAutoPipelining: true }),
  'Redis, with no offline queue': onRedis({ enableOfflineQueue: false }),
  'Redis, connecting lazily': onRedis({ lazyConnect: true, enableOfflineQueue: false }),
  'Redis, on protocol 2': onRedis({ protocol: 2 })
}

for (const [name, create] of Object.entries(stores)) {
  t.test(name, async t => assertContract(t, await create(t)))
}

t.test('the suite fails a store whose release ignores the token', async t => {
  const store: IdempotencyStore = memoryStore()
  const release = store.release.bind(store)
  store.release = async ({ id }) => release({ token: '', ...await store.read(id), id })
  await t.rejects(storeContract.find(({ name }) => name === 'only the owner can write').run(store), /release is refused/)
})
