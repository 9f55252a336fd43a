import assert from 'node:assert/strict'
import fc from 'fast-check'
import t from 'tap'
import { type IdempotencyStore, memoryStore, postgresStore, redisStore } from '../../lib/index.js'
import { pgPool, redisClient } from '../support/clients.js'
import { postgresDatabase, redisDatabase } from '../support/servers.js'
import { CALLERS, histories, type Policy } from './commands.js'
import { Model } from './model.js'
import { System } from './system.js'

const SEED = 20_260_101
const RUNS = 60

const ALWAYS_SEEN = [
  'run', 'answer', 'replay', 'Internal Server Error', 'idempotency_key_in_progress', 'idempotency_key_reused',
  'step called', 'own step recalled', 'earlier step recalled', 'step refused', 'operator did release', 'operator did settle',
  'operator refused: missing', 'operator refused: running', 'operator refused: completed'
]

t.setTimeout(240_000)

async function compare (t, store: IdempotencyStore, policy: Policy, committedBy?: (key: string) => Promise<number[]>) {
  const system = new System(store, policy)
  await system.open()
  t.teardown(() => system.close())
  const seen = new Set<string>()

  await fc.assert(fc.asyncProperty(histories, async commands => {
    const model = new Model(policy)
    for (const command of commands) {
      const expected = model.apply(command)
      assert.deepEqual(await system.apply(command), expected)
      assert.deepEqual(await Promise.all(CALLERS.map(caller => system.inspect(caller))), CALLERS.map(caller => model.inspect(caller)))
      seen.add(expected.saw)
    }
    if (committedBy !== undefined) assert.deepEqual(await committedBy(system.key), model.committed.sort((a, b) => a - b))
  }).beforeEach(() => system.reset()).afterEach(() => system.reset()), { seed: SEED, numRuns: RUNS, includeErrorInReport: true })

  const wanted = [...ALWAYS_SEEN, policy === 'refuse' ? 'idempotency_outcome_unknown' : 'recovery']
  t.same(wanted.filter(name => !seen.has(name)), [], 'it follows the model, through histories that reach every outcome')
}

const options = { timeout: 120_000 }

for (const policy of ['refuse', 'rerun'] as const) {
  t.test(`memory, ${policy}`, options, t => compare(t, memoryStore(), policy))
  t.test(`redis, ${policy}`, options, async t => compare(t, redisStore(redisClient(t, (await redisDatabase(t)).url)), policy))
  t.test(`postgres, ${policy}`, options, async t => compare(t, postgresStore(pgPool(t, (await postgresDatabase(t)).url)), policy))
}

t.test('postgres, transactional', options, async t => {
  const pool = pgPool(t, (await postgresDatabase(t)).url, { max: 50 })
  await pool.query('CREATE TABLE writes (key text, handler integer)')
  await compare(t, postgresStore(pool), 'transactional', async key =>
    (await pool.query('SELECT handler FROM writes WHERE key = $1 ORDER BY handler', [key])).rows.map(row => row.handler))
})
