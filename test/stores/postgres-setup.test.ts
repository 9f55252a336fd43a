import Module from 'node:module'
import Fastify from 'fastify'
import pg from 'pg'
import t from 'tap'
import { idempotencyPlugin, postgresMigrationSql, postgresStore } from '../../lib/index.js'
import { commit } from '../faults/postgres-scenarios.js'
import { countRows, pgPool } from '../support/clients.js'
import { assertContract, newClaim, openStore } from '../support/open-store.js'
import { assertReplayed, payingApp } from '../support/paying-app.js'
import { postgresDatabase } from '../support/servers.js'

const LEAST_GRANTS = [
  'USAGE ON SCHEMA billing',
  ...['keys', 'keys_steps', 'keys_leases', 'keys_resumes'].flatMap(table =>
    ['SELECT', 'INSERT', 'UPDATE', 'DELETE'].map(privilege => `${privilege} ON billing.idempotency_${table}`)),
  'EXECUTE ON FUNCTION billing.idempotency_keys_commit',
  'EXECUTE ON FUNCTION billing.idempotency_keys_record'
]

/** A migrated database, and a role that has the least grants and gets none through PUBLIC. */
async function narrowRole (t) {
  const { url } = await postgresDatabase(t)
  const admin = pgPool(t, url)
  const role = `app_${new URL(url).pathname.slice(1)}`
  await admin.query(postgresMigrationSql({ schema: 'billing' }))
  await admin.query(`CREATE ROLE ${role} LOGIN; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA billing FROM PUBLIC`)
  for (const grant of LEAST_GRANTS) await admin.query(`GRANT ${grant} TO ${role}`)
  return { admin, role, url: url.replace('postgres@', `${role}@`) }
}

/** Starts an app and closes it. Resolves to its warnings. */
async function startUp (store) {
  const warnings = []
  const app = Fastify({ logger: { level: 'warn', stream: { write: line => warnings.push(JSON.parse(line).err?.message) } } })
  try {
    await app.register(idempotencyPlugin, { store }).ready()
  } finally {
    await app.close()
  }
  return warnings
}

t.test('the least grants are enough', async t => {
  const pool = pgPool(t, (await narrowRole(t)).url)
  await assertContract(t, postgresStore(pool, { schema: 'billing', reapIntervalMs: 20 }))
  const effect = async ({ idempotency }) => (await idempotency.tx.query('SELECT 1')).rowCount
  const shop = await payingApp(t, { store: postgresStore(pool, { schema: 'billing' }), transactional: true, effect })
  await assertReplayed(t, shop, 'a', await shop.pay('a'))
})

const placements = { 'a named schema': [{}, { schema: 'billing' }], 'the search path': [{ options: '-c search_path=billing,public' }, {}] }
for (const [name, [client, options]] of Object.entries(placements)) {
  t.test(`in ${name}, each missing grant stops start-up, with the statement that gives it`, async t => {
    const { admin, role, url } = await narrowRole(t)
    const start = () => startUp(postgresStore(pgPool(t, url, client), options))
    for (const grant of LEAST_GRANTS) {
      await admin.query(`REVOKE ${grant} FROM ${role}`)
      const error = await start().catch(error => error)
      t.match(error, { code: 'FST_IDEMPOTENCY_UNUSABLE_STORE', message: `run: GRANT ${grant.split(' ')[0]} ON` })
      await admin.query(`SET search_path = billing; ${error.message.split('run: ')[1]}`)
    }
    t.same(await start(), [])
    t.equal(await countRows(admin, 'billing.idempotency_keys'), 0, 'the check leaves no row')
  })
}

t.test('row security that hides the rows stops start-up', async t => {
  const { admin, url } = await narrowRole(t)
  await admin.query('ALTER TABLE billing.idempotency_keys ENABLE ROW LEVEL SECURITY')
  await t.rejects(startUp(postgresStore(pgPool(t, url), { schema: 'billing' })), /cannot claim a key.*row-level security/)
})

t.test('a read-only or full server is logged, and start-up goes on', async t => {
  const { url } = await postgresDatabase(t)
  const pool = pgPool(t, url)
  await pool.query(postgresMigrationSql())
  t.match(await startUp(postgresStore(pgPool(t, url, { options: '-c default_transaction_read_only=on' }))), [/read-only/])
  await pool.query(`CREATE FUNCTION full_disk () RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
    CREATE TRIGGER full_disk BEFORE INSERT ON idempotency_keys EXECUTE FUNCTION full_disk()`)
  t.match(await startUp(postgresStore(pool)), [/disk_full/])
})

for (const [configured, used] of Object.entries({ off: 'on', local: 'local', remote_apply: 'remote_apply' })) {
  t.test(`where a role's synchronous_commit is ${configured}, every write commits with ${used}`, async t => {
    const { admin, role, url } = await narrowRole(t)
    await admin.query(`ALTER ROLE ${role} SET synchronous_commit = ${configured};
      CREATE TABLE seen (setting text);
      CREATE FUNCTION see () RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
        AS $$ BEGIN INSERT INTO seen VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
      CREATE CONSTRAINT TRIGGER see AFTER INSERT OR UPDATE ON billing.idempotency_keys INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION see()`)
    const pool = pgPool(t, url, { max: 1 })
    for (const connections of [0, 5]) {
      const store = await openStore(t, postgresStore(pool, { schema: 'billing', connections }))
      const claims = ['a', 'b', 'c'].map(id => newClaim(id + connections))
      await Promise.all(claims.map(claim => store.claim(claim)))
      await store.append({ ...claims[0], text: 'step' })
      await store.complete({ ...claims[1], answer: 'done' })
      await commit(store, claims[2])
    }
    t.same((await admin.query('SELECT setting, count(*)::integer FROM seen GROUP BY 1')).rows, [{ setting: used, count: 12 }])
    t.same((await pool.query('SHOW synchronous_commit')).rows, [{ synchronous_commit: configured }], "the app's session is as it was")
  })
}

t.test('a subclass of pg.Pool with its own constructor and connect method works', async t => {
  class CountingPool extends pg.Pool {
    #checkouts = 0

    constructor (url: string) {
      super({ connectionString: url })
    }

    get checkouts () { return this.#checkouts }

    async connect () {
      this.#checkouts++
      return super.connect()
    }
  }
  const { url } = await postgresDatabase(t)
  const pool = new CountingPool(url)
  t.teardown(() => pool.end())
  const store = await openStore(t, postgresStore(pool))
  const claim = newClaim('a')
  t.equal(await store.claim(claim), null)
  const before = pool.checkouts
  t.same(await commit(store, claim), { kind: 'committed' })
  t.equal(pool.checkouts, before + 1)
  t.equal(await countRows(pgPool(t, url), "idempotency_keys WHERE answer = 'done'"), 1)
})

t.test("a pool of pg's native client is refused", async t => {
  // The client class is pg's own. Only the compiled addon behind it is replaced, and nothing calls that.
  const loader = Module as any
  const load = loader._load
  loader._load = (name, ...rest) => name === 'pg-native' ? class {} : load(name, ...rest)
  t.teardown(() => { loader._load = load })
  t.throws(() => postgresStore(new pg.native.Pool()), /does not support pg-native.*new pg\.Pool/)
})
