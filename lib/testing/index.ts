import assert from 'node:assert/strict'
import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import type { Claim, IdempotencyStore, StoredRecord } from '../core/store.js'

export interface ContractCase {
  name: string
  /** Takes a store that is open, and may hold other records. Rejects if the store breaks the contract. */
  run: (store: IdempotencyStore) => Promise<void>
}

const LONG_MS = 60_000
const SHORT_MS = 50
const PATIENCE_MS = 10_000

function newClaim (overrides: Partial<Claim> = {}): Claim {
  return {
    id: randomUUID(), token: randomUUID(), fingerprint: `v1.${randomUUID()}`, leaseMs: LONG_MS, ttlMs: LONG_MS, ...overrides
  }
}

function rivalOf (claim: Claim): Claim {
  return { ...claim, token: randomUUID(), leaseMs: LONG_MS, ttlMs: LONG_MS }
}

function unfinished ({ fingerprint, token }: Claim, lapsed: boolean = false, journal: string = ''): StoredRecord {
  return { finished: false, fingerprint, token, lapsed, journal }
}

function finished ({ fingerprint }: Claim, answer: string): StoredRecord {
  return { finished: true, fingerprint, answer }
}

async function claimed (store: IdempotencyStore, overrides?: Partial<Claim>): Promise<Claim> {
  const claim = newClaim(overrides)
  assert.equal(await store.claim(claim), null, 'a new id is claimed')
  return claim
}

async function lapsed (store: IdempotencyStore): Promise<Claim> {
  const claim = await claimed(store)
  assert.equal(await store.renew({ ...claim, leaseMs: 0 }), true, 'the owner ends its lease')
  return claim
}

async function until (what: string, holds: () => Promise<boolean>): Promise<void> {
  const deadlineMs = performance.now() + PATIENCE_MS
  while (!await holds()) {
    assert.ok(performance.now() < deadlineMs, `waited in vain until ${what}`)
    await sleep(SHORT_MS / 5)
  }
}

async function assertFencedOut (store: IdempotencyStore, claim: Claim): Promise<void> {
  const before = await store.read(claim.id)
  assert.equal(await store.renew(claim), false, 'renew is refused')
  assert.equal(await store.append({ ...claim, text: 'intruder\n' }), false, 'append is refused')
  assert.equal(await store.complete({ ...claim, answer: 'intruder' }), false, 'complete is refused')
  assert.equal(await store.release(claim), false, 'release is refused')
  assert.deepEqual(await store.read(claim.id), before, 'the record is unchanged')
}

const cases: Record<string, ContractCase['run']> = {
  async 'a claim creates a record, and a second claim returns it unchanged' (store) {
    const claim = await claimed(store)
    assert.deepEqual(await store.claim(newClaim({ id: claim.id })), unfinished(claim))
    assert.deepEqual(await store.read(claim.id), unfinished(claim))
  },

  async 'a claim sent twice finds its own token' (store) {
    const claim = await claimed(store)
    assert.deepEqual(await store.claim(claim), unfinished(claim))
  },

  async 'of many simultaneous claims, one wins and the rest see the winner' (store) {
    const id = randomUUID()
    const claims = Array.from({ length: 50 }, () => newClaim({ id }))
    const results = await Promise.all(claims.map(claim => store.claim(claim)))
    const winner = claims[results.indexOf(null)]
    assert.ok(winner, 'one claim wins')
    assert.deepEqual(results, claims.map(claim => claim === winner ? null : unfinished(winner)))
  },

  async 'simultaneous calls for different ids each get their own result' (store) {
    await Promise.all(Array.from({ length: 300 }, async (_, i) => {
      const claim = await claimed(store)
      const answer = `${'é'.repeat(i)} ${i}`
      assert.equal(await store.complete({ ...claim, answer }), true)
      assert.deepEqual(await store.claim(rivalOf(claim)), finished(claim, answer))
    }))
  },

  async 'a missing record reads as null, and no write creates one' (store) {
    const claim = newClaim()
    assert.equal(await store.takeOver({ ...claim, previousToken: randomUUID() }), false)
    await assertFencedOut(store, claim)
    assert.equal(await store.read(claim.id), null)
  },

  async 'only the owner can write' (store) {
    const claim = await claimed(store)
    await assertFencedOut(store, rivalOf(claim))
    await assertFencedOut(store, { ...claim, token: claim.token.slice(0, -1) })
  },

  async 'complete is safe to send twice, and nothing changes a finished record' (store) {
    const claim = await claimed(store)
    assert.equal(await store.complete({ ...claim, answer: 'first' }), true)
    assert.equal(await store.complete({ ...claim, answer: 'first' }), true)
    assert.equal(await store.renew({ ...claim, leaseMs: 0 }), false)
    assert.equal(await store.append({ ...claim, text: 'late\n' }), false)
    assert.equal(await store.release(claim), false)
    assert.equal(await store.takeOver({ ...rivalOf(claim), previousToken: claim.token }), false)
    await assertFencedOut(store, rivalOf(claim))
    assert.deepEqual(await store.read(claim.id), finished(claim, 'first'))
  },

  async 'answers and ids are kept exactly' (store) {
    const stem = randomUUID()
    const ids = ['a', 'A', 'a ', '\'"\\;--$1', '{a},NULL', '*?[x]%_', 'ключ💳', '€'.repeat(200)].map(id => stem + id)
    const answers = ['', '\0', '\n\r\n', '\uFEFFbom', '\'"\\ $$ %s', 'ünï💳', 'running x 1 y\n', 'x'.repeat(1024 * 1024)]
    for (const [i, id] of ids.entries()) {
      const claim = await claimed(store, { id })
      assert.equal(await store.complete({ ...claim, answer: answers[i]! }), true)
      assert.deepEqual(await store.read(id), finished(claim, answers[i]!))
    }
  },

  async 'release frees the id, and sent again does not touch the next owner' (store) {
    const claim = await claimed(store)
    assert.equal(await store.release(claim), true)
    await claimed(store, { id: claim.id })
    await assertFencedOut(store, claim)
  },

  async 'a lease lapses, the record outlives it, and the late owner can still finish' (store) {
    const claim = await claimed(store, { leaseMs: SHORT_MS })
    await until('the lease lapsed', async () =>
      (await store.read(claim.id) as { lapsed?: boolean } | null)?.lapsed === true)
    assert.deepEqual(await store.claim(rivalOf(claim)), unfinished(claim, true))
    assert.equal(await store.complete({ ...claim, answer: 'late' }), true)
  },

  async 'renewing revives a lapsed lease' (store) {
    const claim = await lapsed(store)
    assert.deepEqual(await store.read(claim.id), unfinished(claim, true))
    assert.equal(await store.renew(claim), true)
    assert.deepEqual(await store.read(claim.id), unfinished(claim))
  },

  async 'a takeover needs a lapsed lease and the token that held it' (store) {
    const live = await claimed(store)
    assert.equal(await store.takeOver({ ...rivalOf(live), previousToken: live.token }), false)
    assert.deepEqual(await store.read(live.id), unfinished(live))
    const dead = await lapsed(store)
    assert.equal(await store.takeOver({ ...rivalOf(dead), previousToken: randomUUID() }), false)
    assert.deepEqual(await store.read(dead.id), unfinished(dead, true))
  },

  async 'of many takeovers one wins, keeps the journal, is safe to send twice, and fences the old owner out' (store) {
    const claim = await lapsed(store)
    const journal = '{"step":"ü \\" \\\\"}\n'
    assert.equal(await store.append({ ...claim, text: journal }), true)
    const rivals = Array.from({ length: 20 }, () => ({ ...rivalOf(claim), previousToken: claim.token }))
    const results = await Promise.all(rivals.map(rival => store.takeOver(rival)))
    assert.equal(results.filter(Boolean).length, 1)
    const winner = rivals[results.indexOf(true)]!
    assert.equal(await store.takeOver(winner), true)
    assert.deepEqual(await store.read(claim.id), unfinished(winner, false, journal))
    await assertFencedOut(store, claim)
  },

  async 'simultaneous appends are all kept, and leave the lease alone' (store) {
    const claim = await claimed(store)
    const lines = ['a\n', 'b\n', 'c\n']
    assert.deepEqual(await Promise.all(lines.map(text => store.append({ ...claim, text }))), [true, true, true])
    const record = await store.read(claim.id)
    assert.ok(record?.finished === false && !record.lapsed)
    assert.deepEqual(record.journal.split(/(?<=\n)/).sort(), lines)
  },

  async 'an answer expires after its ttl, and the id can be claimed again' (store) {
    const claim = await claimed(store)
    assert.equal(await store.complete({ ...claim, answer: 'old', ttlMs: SHORT_MS }), true)
    await until('the answer expired', async () => await store.read(claim.id) === null)
    const next = await claimed(store, { id: claim.id })
    assert.deepEqual(await store.read(claim.id), unfinished(next))
  },

  async 'an unfinished record lasts as long as its lease and then its ttl' (store) {
    const held = await claimed(store, { ttlMs: SHORT_MS })
    const dropped = await claimed(store, { leaseMs: SHORT_MS, ttlMs: SHORT_MS })
    await until('the record expired', async () => await store.read(dropped.id) === null)
    await assertFencedOut(store, dropped)
    assert.deepEqual(await store.read(held.id), unfinished(held))
  },

  async 'listLapsed names lapsed records, and no running or finished one' (store) {
    const [dead, live, done] = await Promise.all([lapsed(store), claimed(store), lapsed(store)])
    await store.complete({ ...done, answer: 'done' })
    const listed = new Set<string>()
    let cursor: string | null = null
    do {
      const page = await store.listLapsed(cursor)
      for (const id of page.ids) listed.add(id)
      cursor = page.cursor
    } while (cursor !== null)
    assert.deepEqual([dead, live, done].map(({ id }) => listed.has(id)), [true, false, false])
  }
}

const resumeCases: typeof cases = {
  async 'takeResumes gives the due entries of one route, and postpones them' (store) {
    const [route, token] = [`POST /é'"${randomUUID()}`, randomUUID()]
    const ids = ['a', 'b', 'c']
    await Promise.all([
      ...ids.map(id => store.scheduleResume!({ route, id, token, delayMs: 0 })),
      store.scheduleResume!({ route, id: 'later', token, delayMs: LONG_MS }),
      store.scheduleResume!({ route: randomUUID(), id: 'elsewhere', token, delayMs: 0 })
    ])
    const first = await store.takeResumes!({ route, limit: 2, delayMs: LONG_MS })
    assert.equal(first.length, 2, 'the limit holds')
    const rest = await Promise.all([1, 2].map(() => store.takeResumes!({ route, limit: 9, delayMs: LONG_MS })))
    const taken = [...first, ...rest.flat()].sort((a, b) => a.id.localeCompare(b.id))
    assert.deepEqual(taken, ids.map(id => ({ route, id, token })))

    await store.scheduleResume!({ route, id: 'a', token, delayMs: SHORT_MS })
    for (const when of ['first', 'again']) {
      await until(`the entry is due ${when}`, async () =>
        (await store.takeResumes!({ route, limit: 9, delayMs: SHORT_MS })).length === 1)
    }
  },

  async 'an entry is replaced by a later one, and cancelled only with its own token' (store) {
    const old = { route: randomUUID(), id: randomUUID(), token: randomUUID() }
    const current = { ...old, token: randomUUID() }
    const take = (): Promise<unknown> => store.takeResumes!({ route: old.route, limit: 9, delayMs: 0 })
    await Promise.all([1, 2, 3].map(() => store.scheduleResume!({ ...old, delayMs: LONG_MS })))
    await store.scheduleResume!({ ...current, delayMs: 0 })
    assert.equal(await store.cancelResume!(old), false)
    assert.deepEqual(await take(), [current])
    assert.equal(await store.cancelResume!(current), true)
    assert.equal(await store.cancelResume!(current), false)
    assert.deepEqual(await take(), [])
  }
}

function listOf (byName: typeof cases): ContractCase[] {
  return Object.entries(byName).map(([name, run]) => ({ name, run }))
}

/** What every `IdempotencyStore` must do, as cases for any test runner. */
export const storeContract: readonly ContractCase[] = listOf(cases)

/** What a store must also do to support the `resume` option. */
export const resumeContract: readonly ContractCase[] = listOf(resumeCases)
