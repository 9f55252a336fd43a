import assert from 'node:assert/strict'
import fc from 'fast-check'
import t from 'tap'
import { type IdempotencyStore, memoryStore, postgresStore, redisStore } from '../../lib/index.js'
import { SABOTAGES } from '../chaos/sabotage.js'
import { pgPool, redisClient } from '../support/clients.js'
import { postgresDatabase, redisDatabase } from '../support/servers.js'
import { CALLERS, type Command, DAY_MS, type Entry, histories, type Options, RARE_HISTORIES } from './commands.js'
import { Model } from './model.js'
import { System } from './system.js'

const SEED = 20_260_101
// `run` has fewer ways to end than a request, so it needs fewer histories to reach them all.
const RUNS = { http: 50, run: 20 }

const ALWAYS_SEEN = [
  'run', 'answer', 'replay', 'idempotency_key_in_progress', 'idempotency_key_reused',
  'step called', 'step cut off', 'own step recalled', 'earlier step recalled', 'step refused', 'step refused after release()',
  'operator did release', 'operator did settle', 'operator refused: missing', 'operator refused: running', 'operator refused: completed',
  'stored', 'failure', 'release()', 'failure from an SDK',
  'a step that never returned binds its key', 'an unresolved key expires'
]

const DEFAULTS: Options = {}
const RELEASE_AND_RERUN: Options = { onFailure: 'release', onAbandoned: 'rerun', ttlMs: 35 * DAY_MS }
const OTHER_OPTIONS: Options[] = [{ onAbandoned: 'rerun' }, { onFailure: 'release', unresolvedTtlMs: 2 * DAY_MS }]

t.setTimeout(240_000)
const limit = { timeout: 120_000 }

/** Rejects with the shortest history in which the system and the model differ. Resolves to the outcomes that it met. */
async function compare (t, system: System, options: Options, committedBy?: (key: string) => Promise<number[]>) {
  await system.open()
  t.teardown(() => system.close())
  const seen = new Set<string>()

  const agrees = fc.asyncProperty(histories(system.entry), async commands => {
    const model = new Model(system.entry, options)
    for (const command of commands) {
      const expected = model.apply(command)
      assert.deepEqual(await system.apply(command), expected)
      const reports = await Promise.all(CALLERS.map(caller => system.inspect(caller)))
      assert.deepEqual(reports, CALLERS.map(caller => model.inspect(caller)))
      seen.add(expected.saw)
    }
    for (const rule of model.rulesUsed) seen.add(rule)
    if (committedBy !== undefined) assert.deepEqual(await committedBy(system.key), model.committed.sort((a, b) => a - b))
  })
  const examples = RARE_HISTORIES.map((commands): [Command[]] => [commands])
  await fc.assert(agrees.afterEach(() => system.reset()).beforeEach(() => system.reset()),
    { seed: SEED, numRuns: RUNS[system.entry], examples, includeErrorInReport: true })
  return seen
}

async function assertFollowsModel (
  t, entry: Entry, store: IdempotencyStore, options: Options, committedBy?: (key: string) => Promise<number[]>
) {
  const seen = await compare(t, new System(entry, store, options), options, committedBy)
  const reruns = options.onAbandoned === 'rerun' || options.transactional
  const wanted = [
    ...ALWAYS_SEEN,
    ...entry === 'http' ? ['stored from an SDK', 'refusal'] : [],
    ...reruns ? ['recovery', 'a recovered key stays abandoned'] : ['idempotency_outcome_unknown']
  ]
  t.same(wanted.filter(name => !seen.has(name)), [], 'it follows the model, through histories that reach every outcome')
}

for (const entry of ['http', 'run'] as const) {
  for (const options of [DEFAULTS, RELEASE_AND_RERUN, ...OTHER_OPTIONS]) {
    t.test(`${entry}, memory, ${JSON.stringify(options)}`, limit, t => assertFollowsModel(t, entry, memoryStore(), options))
  }

  for (const options of [DEFAULTS, RELEASE_AND_RERUN]) {
    t.test(`${entry}, redis, ${JSON.stringify(options)}`, limit, async t =>
      assertFollowsModel(t, entry, redisStore(redisClient(t, (await redisDatabase(t)).url)), options))
    t.test(`${entry}, postgres, ${JSON.stringify(options)}`, limit, async t =>
      assertFollowsModel(t, entry, postgresStore(pgPool(t, (await postgresDatabase(t)).url)), options))
  }

  for (const options of [{ transactional: true }, { transactional: true, onFailure: 'keep' }] as const) {
    t.test(`${entry}, postgres, ${JSON.stringify(options)}`, limit, async t => {
      const pool = pgPool(t, (await postgresDatabase(t)).url, { max: 50 })
      await pool.query('CREATE TABLE writes (key text, handler integer)')
      await assertFollowsModel(t, entry, postgresStore(pool), options, async key =>
        (await pool.query('SELECT handler FROM writes WHERE key = $1 ORDER BY handler', [key])).rows.map(row => row.handler))
    })
  }

  t.test(`${entry}: when 'keep' is broken, the model finds a failure whose key is gone`, limit, async t => {
    const store = memoryStore()
    const system = new System(entry, store, DEFAULTS)
    SABOTAGES.keep(store)
    await t.rejects(compare(t, system, DEFAULTS), { message: /"kind":"end".*\n- +state: 'abandoned'/s })
  })
}

t.test('when a key with no answer is kept only for ttlMs, the model finds it gone', limit, async t => {
  const system = new System('http', memoryStore(), { unresolvedTtlMs: DAY_MS })
  await t.rejects(compare(t, system, DEFAULTS), { message: /"kind":"neglect".*\n- +state: 'abandoned'/s })
})
