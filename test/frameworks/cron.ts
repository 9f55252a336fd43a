import { until } from '../support/until.js'
import { recipeDatabase, startRecipe } from './recipes.js'

// The instances fire up to two seconds apart. At that moment their local dates differ too.
const INSTANCES = [
  { CLOCK: '2030-03-31T01:59:59.500Z', TZ: 'UTC' },
  { CLOCK: '2030-03-31T01:59:59.500Z', TZ: 'America/Los_Angeles' },
  { CLOCK: '2030-03-31T01:59:57.500Z', TZ: 'Europe/Berlin' }
]

async function cronRig (t, file: string) {
  const database = await recipeDatabase(t)
  await database.pool.query("INSERT INTO accounts VALUES ('a'), ('b')")
  const instances = await Promise.all(INSTANCES.map((env, index) =>
    startRecipe(t, file, { ...env, DATABASE_URL: database.url, PGAPPNAME: String(index) })))

  async function assertChargedOnce (t, alive: typeof instances) {
    const reports = await Promise.all(alive.map(({ logs }) => until(() => logs.find(({ msg }) => msg === 'fees charged'), 40_000)))
    t.same(reports.map(({ day, accounts }) => [day, accounts]), alive.map(() => ['2030-03-31', 2]), 'each has the result')
    t.equal(reports.filter(({ replayed }) => !replayed).length, 1, 'one did the work')
    const fees = await database.rows('SELECT account, day::text FROM fees ORDER BY account')
    t.same(fees, ['a', 'b'].map(account => ({ account, day: '2030-03-31' })))
  }

  return { database, instances, assertChargedOnce }
}

export function cronTests (t, file: string): void {
  t.test('cron: three instances whose clocks differ', async t => {
    const { instances, assertChargedOnce } = await cronRig(t, file)
    for (const instance of instances) instance.startClock()
    await assertChargedOnce(t, instances)
    t.same(await Promise.all(instances.map(instance => instance.close())), [0, 0, 0], 'closing the app stops the job')
  })

  t.test('cron: the instance that does the work is killed', async t => {
    const { database, instances, assertChargedOnce } = await cronRig(t, file)
    const unblock = await database.blockWrites('fees')
    for (const instance of instances) instance.startClock()
    const owner = instances[Number(await until(() => database.blockedWriter('fees')))]
    await owner.kill()
    await unblock()
    await assertChargedOnce(t, instances.filter(instance => instance !== owner))
  })
}
