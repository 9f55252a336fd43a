import { existsSync, mkdirSync, mkdtempSync, readFileSync, renameSync, rmSync, statSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import t from 'tap'
import { until } from '../support/until.js'
import { settled, times } from './client.js'
import { startProcess } from './harness.js'

const folder = mkdtempSync(join(tmpdir(), 'embedded-disk-'))
t.teardown(() => rmSync(folder, { recursive: true }))
const slow = { timeout: 180_000 }
const DATA = join('not', 'yet', 'created')

/** The service, with its data under `root` and faulty-disk.cjs loaded. */
function startOn (t, root: string) {
  const NODE_OPTIONS = `--require ${JSON.stringify(join(__dirname, 'faulty-disk.cjs'))}`
  return startProcess(t, { NODE_OPTIONS, DISK_STATE: folder, DATA_DIR: join(root, DATA), IDEMPOTENCY_LEASE_MS: '1000' })
}

/** Builds at `target` what the worst power cut would leave of a directory: only what was synced. */
function restoreSynced (id: string, target: string) {
  const saved = (id: string) => existsSync(join(folder, 'synced', id)) ? readFileSync(join(folder, 'synced', id)) : undefined
  mkdirSync(target, { mode: 0o700 })
  for (const entry of JSON.parse(saved(id)?.toString() ?? '[]')) {
    if (entry.isDirectory) restoreSynced(entry.id, join(target, entry.name))
    else writeFileSync(join(target, entry.name), saved(entry.id) ?? '')
  }
}

async function paymentIds (api) {
  const ids: string[] = []
  for (let cursor = ''; cursor !== null;) {
    const { json } = await settled(() => api.send(`/payments?limit=100${cursor && `&cursor=${cursor}`}`))
    ids.push(...json.data.map(payment => payment.paymentId))
    cursor = json.nextCursor
  }
  return ids.sort()
}

// Creating a database is slow, so the second test uses the one that the first creates.
const original = join(folder, 'original')

t.test('a power cut loses no payment that was answered', slow, async t => {
  mkdirSync(original)
  mkdirSync(join(folder, 'synced'))
  const { ino, birthtimeMs } = statSync(original)
  const cutPower = (name: string) => restoreSynced(`${ino}-${birthtimeMs}`, join(folder, name))

  const first = await startOn(t, original)
  const answers = await Promise.all(times(10, index => settled(() => first.pay(`k${index}`))))
  cutPower('after the answers')
  // Stopping makes a checkpoint, after which the payments are read from the tables' files and not from the log.
  t.equal(await first.stop('SIGTERM'), 0)
  cutPower('after a checkpoint')
  rmSync(join(folder, 'synced'), { recursive: true })

  for (const name of ['after the answers', 'after a checkpoint']) {
    const api = await startOn(t, join(folder, name))
    t.strictSame(await paymentIds(api), answers.map(answer => answer.json.paymentId).sort(), name)
    t.hasStrict(await settled(() => api.pay('k9')), { replayed: true, text: answers[9]!.text })
    await api.stop('SIGKILL')
  }
})

t.test('a full disk gets 503, loses nothing, and needs no restart once there is room', slow, async t => {
  const api = await startOn(t, original)
  const expected = await paymentIds(api)

  for (const [failing, logged] of [['growth', /could not extend file/], ['the log', /PANIC: +could not write to log file/]] as const) {
    writeFileSync(join(folder, 'full.new'), failing)
    renameSync(join(folder, 'full.new'), join(folder, 'full'))
    const answers = new Map()
    for (let refused = 0; refused < 3 && answers.size < 500;) {
      const key = `${failing.length}-${answers.size}`
      answers.set(key, await api.pay(key))
      if (answers.get(key).status !== 201) refused++
    }
    const refusals = [...answers.values()].filter(answer => answer.status !== 201)
    t.strictSame(refusals.map(answer => [answer.status, answer.headers.has('retry-after')]), times(3, () => [503, true]), failing)
    t.ok(await until(() => api.log.some(line => logged.test(line))), 'the log gives the cause')
    t.equal((await api.send('/health')).status, 200)

    rmSync(join(folder, 'full'))
    const retries = await Promise.all([...answers.keys()].map(key => settled(() => api.pay(key))))
    t.strictSame(retries.map(retry => retry.status), retries.map(() => 201))
    const changed = [...answers.values()].filter((answer, index) => answer.status === 201 && answer.text !== retries[index]!.text)
    t.strictSame(changed, [], 'earlier answers are replayed')
    expected.push(...retries.map(retry => retry.json.paymentId))
    t.strictSame(await paymentIds(api), expected.sort(), 'each key has one payment')
  }
  t.equal(await api.stop('SIGTERM'), 0)
})
