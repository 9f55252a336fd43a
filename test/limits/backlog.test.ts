import t from 'tap'
import { Backlog } from '../../lib/core/backlog.js'

const MIB = 1024 * 1024

function setUp (t) {
  const backlog = new Backlog()
  t.teardown(() => backlog.close())
  const store = { isUp: false }
  const ended: string[] = []
  /** Returns whether the backlog took the write. */
  function add (token: string, bytes: number, precaution = false) {
    backlog.add(token, { bytes, precaution, giveUpAfterMs: 60_000, send: async () => store.isUp, onEnd: () => ended.push(token) })
    return backlog.owes(token)
  }
  return { backlog, store, ended, add }
}

t.test('a write past 64 MiB is dropped at once, and one that lands makes room', async t => {
  const { backlog, store, ended, add } = setUp(t)
  t.same([add('a', 32 * MIB), add('b', 31 * MIB), add('c', 2 * MIB), add('small', 100)], [true, true, false, true])
  t.same(ended, ['c'])

  await backlog.send('a')
  t.equal(add('d', 2 * MIB), false, 'a write that failed again still counts')
  store.isUp = true
  await backlog.send('a')
  t.equal(add('e', 32 * MIB), true)
  t.same(ended, ['c', 'd', 'a'])
})

t.test('withdrawn claims are bounded though they have no bytes, and leave half the room to answers', async t => {
  const { add } = setUp(t)
  const taken = Array.from({ length: 20_000 }, (_, i) => add(`claim-${i}`, 0, true)).filter(Boolean).length
  t.ok(taken > 10_000 && taken < 20_000, `${taken} were taken`)
  t.equal(add('answer', 31 * MIB), true)
})

t.test('closing ends every write once, and takes no more', async t => {
  const { backlog, ended, add } = setUp(t)
  add('before', 1)
  await backlog.close()
  t.equal(add('after', 1), false)
  t.same(ended, ['before', 'after'])
})
