import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import t from 'tap'
import { schemaPath, schemaSql } from '../../deploy/schema.js'
import { times } from './client.js'
import { backend, startApp, type Backend } from './harness.js'

const catalog = (db: Backend) => db.sql(`
  SELECT concat_ws(' ', table_name, column_name, udt_name, is_nullable, column_default) AS item FROM information_schema.columns WHERE table_schema = 'public'
  UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
  UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = 'public'::regnamespace
  UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'public'::regnamespace
  UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
  ORDER BY 1`)

t.test('schema.sql is current', async t => {
  t.equal(readFileSync(schemaPath, 'utf8'), schemaSql, 'regenerate it with: npx tsx deploy/schema.ts')
})

t.test('schema.sql, applied twice, makes what instances that start together make', async t => {
  const [byHand, byService] = [await backend(t, 'postgres'), await backend(t, 'postgres')]
  for (let round = 0; round < 2; round++) await byHand.sql(readFileSync(schemaPath, 'utf8'))
  await Promise.all(times(6, () => startApp(t, byService.env)))

  const items = await catalog(byHand)
  t.strictSame(items, await catalog(byService))
  for (const table of ['payments', 'refunds', 'idempotency_keys']) t.ok(items.some(({ item }) => item.startsWith(`${table} `)), table)
})

t.test('on a schema applied by hand, the service needs no right to change it', async t => {
  const db = await backend(t, 'postgres')
  const url = new URL(db.env.DATABASE_URL)
  url.username = url.password = `${url.pathname.slice(1)}_service`
  await db.sql(readFileSync(schemaPath, 'utf8'))
  await db.sql(`
    REVOKE CREATE ON SCHEMA public FROM PUBLIC;
    CREATE ROLE ${url.username} LOGIN PASSWORD '${url.password}';
    GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO ${url.username}`)
  const api = await startApp(t, { DATABASE_URL: url.href })
  t.equal((await api.refund((await api.pay('p')).json.paymentId, 'r', 1)).status, 201)
})

t.test('an upgrade that waits behind a long reader gives up, and works once the reader has ended', async t => {
  const db = await backend(t, 'postgres')
  await db.sql(readFileSync(join(__dirname, '../fixtures/format-1/schema.sql'), 'utf8'))
  await db.sql('BEGIN; SELECT FROM payments')
  await t.rejects(startApp(t, db.env), /DATABASE_URL: .*lock timeout/)
  await db.sql('COMMIT')
  t.equal((await (await startApp(t, db.env)).pay('k')).status, 201)
})

t.test('a newer schema stops start-up', async t => {
  const db = await backend(t, 'postgres')
  await startApp(t, db.env)
  await db.sql('INSERT INTO payments_migrations VALUES (999)')
  await t.rejects(startApp(t, db.env), /DATABASE_URL: its schema is at version 999/)
})
