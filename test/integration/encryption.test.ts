import { execFile } from 'node:child_process'
import { randomBytes } from 'node:crypto'
import { join } from 'node:path'
import Fastify from 'fastify'
import t from 'tap'
import { bin } from '../../package.json'
import { idempotencyPlugin, memoryStore } from '../../lib/index.js'
import { assertProblem, assertReplay, listen, slowStore } from '../plugin/harness.js'
import { pauseResuming, serveResumable } from '../resume/harness.js'
import { countRows, pgPool, redisClient } from '../support/clients.js'
import { newClaim } from '../support/open-store.js'
import { until } from '../support/until.js'
import { freshStore, SERVER_STORES, storeAt, STORES } from './stores.js'

t.setTimeout(240_000)

const [OLD, NEW] = [randomBytes(32), randomBytes(32)]
const SECRET = 'card-4242424242424242'
const NO_KEYS = 'the record is encrypted, and no encryptionKeys are set'
const WRONG_KEY = 'the record is encrypted under a key that is not in encryptionKeys'
const DAMAGED = 'an encrypted record is damaged, or was copied from another record'
const failing = { headers: { 'x-retry-count': 'fail' } }

/** One instance. Its route charges in a step, and then fails if the request is `failing`. */
async function instance (t, store, encryptionKeys?: Buffer[], route: any = {}) {
  const { handler, ...idempotency } = route
  const logs: string[] = []
  const calls = { handler: 0, charge: 0 }
  const app = Fastify({ logger: { level: 'debug', stream: { write: line => logs.push(line) } } })
  await app.register(idempotencyPlugin, { store, encryptionKeys, onAbandoned: 'rerun', leaseMs: 60_000, timeoutMs: 20_000 })
  app.post('/', { config: { idempotency } }, handler ?? (async (request, reply) => {
    calls.handler++
    const charge = await request.idempotency.step('charge', () => `${SECRET}-${++calls.charge}`)
    if (request.headers['x-retry-count'] === 'fail') throw new Error('down')
    reply.code(201).header('x-receipt', SECRET)
    return { charge, note: 'Zoë \0' }
  }))
  return { ...await listen(t, app), keys: app.idempotency, calls, logs }
}

/** Everything that a server holds, read with its own driver. Of the memory store, the records with these ids. */
async function dump (t, { url, store }, ids: string[]): Promise<string> {
  if (url === '') return JSON.stringify(await Promise.all(ids.map(id => store.read(id))))
  if (url.startsWith('redis')) {
    const redis = redisClient(t, url)
    return (await redis.mget(await redis.keys('*'))).join('\n')
  }
  const pool = pgPool(t, url, { options: '-c bytea_output=escape' })
  const { rows: tables } = await pool.query("SELECT tablename FROM pg_tables WHERE tablename LIKE 'idempotency%'")
  return JSON.stringify(await Promise.all(tables.map(async ({ tablename }) => (await pool.query(`SELECT t::text FROM ${tablename} t`)).rows)))
}

async function assertOnlyCiphertext (t, backend, ids: string[], ciphertexts: number) {
  const stored = await dump(t, backend, ids)
  t.notMatch(stored, SECRET, 'the store has no plaintext')
  t.equal(stored.split('enc1.').length - 1, ciphertexts, 'and has the ciphertexts')
}

/** Writes a record as a fault or a person with access to the store would. */
async function plant (store, id: string, { fingerprint, journal, answer }: any) {
  const claim = newClaim(id, { fingerprint })
  await store.claim(claim)
  if (answer !== undefined) return store.complete({ ...claim, answer })
  await store.append({ ...claim, text: journal })
  return store.renew({ ...claim, leaseMs: 0 })
}

/** The request gets 503, its log names the cause, and neither it nor an operator changes the record. */
async function assertUnreadable (t, reader, key: string, cause: string, name: string) {
  const before = await reader.keys.store.read(key)
  const runs = reader.calls.handler
  reader.logs.length = 0
  assertProblem(t, await reader.send({ key }), 503, 'idempotency_store_unavailable', name)
  t.match(reader.logs.join(''), cause)
  t.hasStrict(await reader.keys.inspect({ key }), { key, state: 'unreadable', cause, steps: [], route: '/' })
  if (!before.finished) {
    await t.rejects(reader.keys.release({ key }), { message: cause })
    await t.rejects(reader.keys.settle({ key }, { statusCode: 200 }), { message: cause })
  }
  t.strictSame([await reader.keys.store.read(key), reader.calls.handler], [before, runs])
}

async function statesIn (listing) {
  const states = {}
  for await (const { key, state } of listing) states[key] = state
  return states
}

for (const kind of STORES) {
  t.test(`${kind}: answers, steps, settled answers and the values of run are stored encrypted`, async t => {
    const backend = await freshStore(t, kind)
    const { send, keys, calls } = await instance(t, backend.store, [OLD])
    t.equal(keys.store, backend.store)

    const first = await send({ key: 'paid' })
    assertReplay(t, await send({ key: 'paid' }), first)
    assertProblem(t, await send({ key: 'paid', body: { amount: 11 } }), 422, 'idempotency_key_reused')
    for (const key of ['failed', 'settled']) await send({ key, ...failing })
    t.same(await keys.settle({ key: 'settled' }, { statusCode: 201, body: SECRET }), { changed: true })
    t.has(await send({ key: 'settled' }), { text: SECRET, replayed: true })
    const job = { name: 'job', key: 'j', scope: null }
    await keys.run(job, ({ step }) => step('charge', () => SECRET))
    t.strictSame(await keys.run(job, () => 'again'), { value: SECRET, replayed: true })
    await assertOnlyCiphertext(t, backend, ['paid', 'failed', 'settled', (await keys.inspect(job)).id], 4)

    t.hasStrict(await keys.inspect({ key: 'failed' }), { state: 'abandoned', stepResults: { charge: `${SECRET}-2` } })
    t.same(await keys.release({ key: 'failed' }), { changed: true })
    t.has((await send({ key: 'failed' })).json, { charge: `${SECRET}-2` })
    t.equal(calls.charge, 3)
  })

  t.test(`${kind}: keys are turned on and rotated`, async t => {
    const { store } = await freshStore(t, kind)
    const [plain, old, added, moved, dropped] =
      await Promise.all([undefined, [OLD], [OLD, NEW], [NEW, OLD], [NEW]].map(keys => instance(t, store, keys)))
    const pairs = [[plain, old], [old, added], [added, old], [added, moved], [moved, added], [moved, dropped], [dropped, moved]]
    for (const [i, [writer, reader]] of pairs.entries()) {
      const first = await writer.send({ key: `paid-${i}` })
      assertReplay(t, await reader.send({ key: `paid-${i}` }), first)
      await writer.send({ key: `failed-${i}`, ...failing })
      const charges = reader.calls.charge
      t.has((await reader.send({ key: `failed-${i}` })).json, { charge: `${SECRET}-${writer.calls.charge}` })
      t.equal(reader.calls.charge, charges, 'the step is not called again')
    }
  })

  t.test(`${kind}: a record that does not open is refused, reported and left as it is`, async t => {
    const { store } = await freshStore(t, kind)
    const [writer, wrong, plain] = await Promise.all([[OLD], [NEW], undefined].map(keys => instance(t, store, keys)))
    await writer.send({ key: 'paid' })
    await writer.send({ key: 'failed', ...failing })
    for (const key of ['paid', 'failed']) {
      await assertUnreadable(t, wrong, key, WRONG_KEY, `${key}, with a wrong key`)
      await assertUnreadable(t, plain, key, NO_KEYS, `${key}, with no keys`)
    }

    await plain.send({ key: 'readable', ...failing })
    for (const { keys } of [wrong, plain]) {
      for (const listing of [keys.listAbandoned(), keys.listUnresolved()]) {
        t.strictSame(await statesIn(listing), { failed: 'unreadable', readable: 'abandoned' })
      }
    }
    t.has((await writer.send({ key: 'failed' })).json, { charge: `${SECRET}-2` }, 'the right key still finishes it')
  })

  t.test(`${kind}: a damaged or copied ciphertext does not open`, async t => {
    const { store } = await freshStore(t, kind)
    const app = await instance(t, store, [OLD])
    const flip = (text: string) => text.replace(/(enc1\..{30})(.)/, (_, start, character) => start + (character === 'A' ? 'B' : 'A'))
    const cases = {
      'a changed answer': record => ({ ...record, answer: flip(record.answer) }),
      'a cut answer': record => ({ ...record, answer: record.answer.slice(0, 20) }),
      "an answer under another request's fingerprint": record => ({ ...record, fingerprint: record.fingerprint.replace(/\d{13}/, '1') }),
      'a changed step': record => ({ ...record, journal: flip(record.journal) }),
      'a renamed step': record => ({ ...record, journal: record.journal.replace('charge', 'refund') }),
      "a step under another request's fingerprint": record => ({ ...record, fingerprint: record.fingerprint.replace(/\d{13}/, '1') }),
      'an answer from another key': record => record,
      'a step from another key': record => record
    }
    for (const [i, [name, change]] of Object.entries(cases).entries()) {
      // The genuine record is made in a store of its own, so that its id is still free in this one.
      const key = `key-${i}`
      const source = await instance(t, slowStore(), [OLD])
      const sourceKey = name.endsWith('another key') ? 'other' : key
      await source.send({ key: sourceKey, ...(name.includes('step') && failing) })
      await plant(store, key, change(await source.keys.store.read(sourceKey)))
      await assertUnreadable(t, app, key, DAMAGED, name)
    }

    const source = await instance(t, slowStore(), [OLD])
    const first = await source.send({ key: 'intact' })
    await plant(store, 'intact', await source.keys.store.read('intact'))
    assertReplay(t, await app.send({ key: 'intact' }), first, 'a record that is copied whole opens under its own key')
  })

  t.test(`${kind}: an answer that is sent again after a lost reply is not taken for another attempt's`, async t => {
    const { store } = await freshStore(t, kind)
    const complete = store.complete.bind(store)
    const { send, logs } = await instance(t, store, [OLD])
    const results: boolean[] = []
    store.complete = async completion => {
      if (results.push(await complete(completion)) === 1) throw new Error('the reply was lost')
      return results.at(-1)
    }
    const first = await send()
    await until(() => results.length === 2)
    t.strictSame(results, [true, true])
    assertReplay(t, await send(), first)
    t.notMatch(logs.join(''), 'no longer owns')
  })

  t.test(`${kind}: the size limits apply to the plaintext`, async t => {
    const { store } = await freshStore(t, kind)
    const limit = 1024 * 1024
    const { send } = await instance(t, store, [OLD], {
      async handler ({ body, idempotency }) {
        await idempotency.step('large', () => 'x'.repeat(limit - '{"step":"large","result":""}\n'.length))
        return randomBytes(body.bytes)
      }
    })
    const [fits, over] = [{ key: 'fits', body: { bytes: limit } }, { key: 'over', body: { bytes: limit + 1 } }]
    const [first, retry] = [await send(fits), await send(fits)]
    t.ok(first.bytes.length === limit && retry.replayed && retry.bytes.equals(first.bytes))
    t.strictSame([(await send(over)).status, (await send(over)).status], [200, 410])
  })
}

for (const kind of ['memory', 'postgres'] as const) {
  t.test(`${kind}: a saved request is encrypted, and only an instance with its key resumes it`, async t => {
    const backend = await freshStore(t, kind)
    const { store } = backend
    const unpause = pauseResuming(store)
    const writer = await serveResumable(t, store, { plugin: { encryptionKeys: [OLD] } })
    const request = { key: 'order', body: { card: SECRET } }
    t.equal((await writer.send(request)).status, 500)
    await writer.app.close()
    const before = await dump(t, backend, ['order'])
    t.notMatch(before, /first charge|"request":/)
    await assertOnlyCiphertext(t, backend, ['order'], 2)

    const reopened = () => kind === 'memory' ? store : storeAt(t, backend.url)
    unpause()
    for (const encryptionKeys of [[NEW], undefined]) {
      const locked = reopened()
      const read = locked.read.bind(locked)
      const seen = []
      const stranger = await serveResumable(t, locked, { plugin: { encryptionKeys } })
      locked.read = async id => seen[seen.push(await read(id)) - 1]
      await until(() => seen.length >= 2)
      await stranger.app.close()
      t.strictSame([stranger.resumes, seen.at(-1)], [[], seen[0]])
    }

    const heir = await serveResumable(t, reopened(), { plugin: { encryptionKeys: [NEW, OLD] } })
    await heir.completed({ key: 'order' })
    t.match(heir.resumes, [{ body: request.body }])
    t.has(await heir.send(request), { status: 201, text: '{"charge":"first charge"}', replayed: true })
  })
}

t.test('postgres: transactions', async t => {
  const backend = await freshStore(t, 'postgres', { reapIntervalMs: 0 })
  const { store } = backend
  const pool = pgPool(t, backend.url)
  await pool.query('CREATE TABLE orders (key text)')
  const insert = 'INSERT INTO orders VALUES ($1)'
  const orders = (key: string) => countRows(pool, 'orders WHERE key LIKE $1', [key])
  const deferring = async ({ idempotency: { tx, key } }) => {
    tx.defer(insert, [key])
    return { key, secret: SECRET }
  }

  for (const shareCommits of [false, true]) {
    const { send } = await instance(t, store, [OLD], { transactional: true, shareCommits, handler: deferring })
    const keys = Array.from({ length: 20 }, (_, i) => `${shareCommits}-${i}`)
    const answers = await Promise.all(keys.map(key => send({ key })))
    const retries = await Promise.all(keys.map(key => send({ key })))
    t.strictSame(retries.map(({ json, replayed }) => [json, replayed]), keys.map(key => [{ key, secret: SECRET }, true]))
    t.ok(answers.every(({ status }) => status === 200))
    t.equal(await orders(`${shareCommits}-%`), keys.length, `defer, with shareCommits: ${shareCommits}`)
  }

  const querying = await instance(t, store, [OLD], {
    transactional: true,
    async handler ({ idempotency: { tx, key, step } }) {
      await tx.query(insert, [key])
      return step('charge', () => SECRET)
    }
  })
  const begin = store.begin.bind(store)
  store.begin = (...args) => {
    const transaction = begin(...args)
    const commit = transaction.commit.bind(transaction)
    transaction.commit = completion => commit(completion).then(() => { throw new Error('the reply was lost') })
    return transaction
  }
  t.has(await querying.send({ key: 'unconfirmed' }), { status: 200, text: SECRET, replayed: false }, 'an attempt knows its own commit')
  t.match(querying.logs.join(''), 'the reply was lost')
  t.equal(await orders('unconfirmed'), 1)
  await assertOnlyCiphertext(t, backend, [], 42)
})

t.test('postgres: record', async t => {
  const backend = await freshStore(t, 'postgres')
  const pool = pgPool(t, backend.url)
  await pool.query('CREATE TABLE orders (key text)')
  const name = 'the "order" \\ step'
  const statements: string[] = []
  const { send, keys } = await instance(t, backend.store, [OLD], {
    async handler ({ headers, idempotency: { key, step } }) {
      const order = await step(name, async ({ record }) => {
        const client = await pool.connect()
        await client.query('BEGIN')
        await client.query('INSERT INTO orders VALUES ($1)', [key])
        await record(SECRET, sql => statements.push(sql) && client.query(sql))
        await client.query('COMMIT').finally(() => client.release())
      })
      // A step that was recorded the usual way is known to the SQL by its label.
      let recordLate
      await step(`${name} 2`, ({ record }) => { recordLate = record })
      if (headers['x-retry-count'] !== 'fail') return { order }
      await t.rejects(recordLate('again', sql => pool.query(sql)), /already recorded/)
      throw new Error('down')
    }
  })
  t.equal((await send({ key: 'k', ...failing })).status, 500)
  await assertOnlyCiphertext(t, backend, [], 2)
  t.notMatch(statements[0], Buffer.from(SECRET).toString('hex'), "the statement, which reaches the ORM's log, has none either")
  t.hasStrict(await keys.inspect({ key: 'k' }), { stepResults: { [name]: SECRET } })
  t.strictSame((await send({ key: 'k' })).json, { order: SECRET })
  t.equal(await countRows(pool, 'orders'), 1)
})

for (const kind of SERVER_STORES) {
  t.test(`${kind}: the command line`, async t => {
    const backend = await freshStore(t, kind)
    const { send } = await instance(t, backend.store, [OLD])
    for (const key of ['one', 'two']) await send({ key, ...failing })
    const cli = (keys: string, ...args: string[]) => new Promise<{ code: unknown, out: string, err: string }>(resolve => {
      const program = join(__dirname, '../..', bin['fastify-idempotency-key'])
      execFile(process.execPath, [program, ...args, '--url', backend.url], { env: { IDEMPOTENCY_ENCRYPTION_KEYS: keys } },
        (error, out, err) => resolve({ code: error?.code ?? 0, out, err }))
    })
    const [right, wrong] = [`${OLD.toString('base64')},${NEW.toString('hex')}`, NEW.toString('base64')]

    const listing = await cli(wrong, 'list')
    const report = { state: 'unreadable', cause: WRONG_KEY }
    t.match([listing.code, listing.out.trim().split('\n').map(line => JSON.parse(line))], [0, [report, report]])
    t.match(await cli('', 'inspect', 'one'), { code: 1, out: '"state":"unreadable"', err: NO_KEYS })
    t.match(await cli(wrong, 'release', 'one'), { code: 1, err: WRONG_KEY })
    const mistyped = await cli(wrong.slice(1), 'list')
    t.match(mistyped, { code: 2, err: /key 1 must be 32 bytes.*IDEMPOTENCY_ENCRYPTION_KEYS/ })
    t.notMatch(mistyped.err + listing.out, wrong.slice(1, 9))

    t.match(await cli(right, 'inspect', 'one'), { code: 0, out: `"stepResults":{"charge":"${SECRET}-1"}` })
    t.has(await cli(right, 'settle', 'two', '--status=201', `--body="${SECRET}"`), { code: 0 })
    t.has(await send({ key: 'two' }), { json: SECRET, replayed: true })
    await assertOnlyCiphertext(t, backend, [], 2)
  })
}

t.test('a nested registration inherits the keys, unless it has its own', async t => {
  const store = memoryStore()
  const app = Fastify()
  t.teardown(() => app.close())
  app.register(idempotencyPlugin, { store, encryptionKeys: [OLD] })
  for (const [name, encryptionKeys] of Object.entries({ inherits: undefined, own: [NEW] })) {
    app.register(async routes => {
      routes.register(idempotencyPlugin, { store, encryptionKeys })
      routes.post(`/${name}`, async () => SECRET)
    })
  }
  for (const [key, state] of [['inherits', 'completed'], ['own', 'unreadable']]) {
    await app.inject({ method: 'POST', url: `/${key}`, headers: { 'idempotency-key': key } })
    const report = await app.idempotency.inspect({ key })
    t.equal(report.state, state)
    t.match(await store.read(report.id), { answer: /^enc1\./ })
  }
})
