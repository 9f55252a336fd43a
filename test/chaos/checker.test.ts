import t from 'tap'
import { check } from './checker.js'
import type { Effect, Ending, Exchange, Fault, History, Kind, Operation } from './history.js'

const CALM_MS = 100_000
const RECONCILED_MS = 200_000
const NOTHING_ALLOWED = { unknownAfterFailure: 0, unknownAfterKill: 0, repeatedAfterWipe: 0, displacedAfterWipe: 0 }

/** An exchange's number is its time, and it takes 10 ms. */
const at = (sentAtMs: number, status: number, text: string, more: Partial<Exchange> = {}): Exchange =>
  ({ number: sentAtMs, instance: 0, amount: 10, ending: 'succeed', sentAtMs, endedAtMs: sentAtMs + 10, status, text, replayed: false, ...more })
const success = (sentAtMs: number, ids: object, amount = 10) => at(sentAtMs, 201, JSON.stringify({ ...ids, amount }), { amount })
const paid = (sentAtMs: number, paymentId = 'p') => success(sentAtMs, { paymentId })
const reused = (sentAtMs: number, amount: number) => at(sentAtMs, 422, 'idempotency_key_reused', { amount })
const unknown = (sentAtMs: number) => at(sentAtMs, 500, 'idempotency_outcome_unknown', { instance: 1 })
const exceeds = (sentAtMs: number, amount: number) => at(sentAtMs, 422, 'refund_exceeds_payment', { amount })

const operation = (kind: Kind, exchanges: Exchange[], more: Partial<Operation> = {}): Operation => ({ kind, account: 'north', key: 'k', exchanges, ...more })
const effect = (kind: Kind, id: string, more: Partial<Effect> = {}): Effect => ({ kind, id, account: 'north', key: 'k', amount: 10, ...more })
const fault = (kind: Fault['kind'], fromMs: number, instance?: number): Fault => ({ kind, instance, fromMs, untilMs: fromMs + 1 })
const ROW = effect('payment', 'p')

function judge (operations: Operation[], effects: Effect[], faults: Fault[] = [], more: Partial<History> = {}) {
  const reconciled = { atMs: RECONCILED_MS, settled: 0, released: 0 }
  const history: History = {
    operations, effects, effectsBeforeAskingAgain: effects, faults, crashes: [], reconciled, calmAtMs: CALM_MS, plainHoldsMs: 100, ...more
  }
  const { violations, allowances } = check(history)
  return { rules: violations.map(({ rule }) => rule), allowances }
}

const payment = (exchanges: Exchange[], effects = [ROW], faults: Fault[] = []) => judge([operation('payment', exchanges)], effects, faults)

t.test('payments', async t => {
  t.same(payment([at(0, 0, ''), at(20, 409, 'idempotency_key_in_progress'), paid(40), paid(CALM_MS)]), { rules: [], allowances: NOTHING_ALLOWED })
  t.same(payment([paid(0), paid(CALM_MS)], [ROW, effect('payment', 'q')]).rules, ['effect repeated'])
  t.same(payment([paid(0), paid(CALM_MS, 'q')], [ROW, effect('payment', 'q')], [fault('wipe', 50)]).rules,
    ['effect repeated', 'successes differ'], 'a wipe excuses no second row')
  t.same(payment([paid(CALM_MS)], []).rules, ['success without effect'])
  t.same(payment([paid(0), success(CALM_MS, { paymentId: 'p', extra: 1 })]).rules, ['successes differ'])
  t.same(payment([paid(CALM_MS)], [ROW, effect('payment', 'q', { key: 'unsent' })]).rules, ['effect without request'])
  t.same(payment([at(0, 500, 'internal_error'), paid(CALM_MS)]).rules, ['unexpected answer'])
  t.same(judge([], [], [], { crashes: ['TypeError'] }).rules, ['process crashed'])
})

t.test('accounts that share a key text', async t => {
  const both = (southGets: string) => [operation('payment', [paid(CALM_MS)]), operation('payment', [paid(CALM_MS, southGets)], { account: 'south' })]
  t.same(judge(both('q'), [ROW, effect('payment', 'q', { account: 'south' })]).rules, [])
  t.same(judge(both('p'), [ROW]).rules, ["another account's answer"])
})

t.test('changed bodies', async t => {
  t.same(payment([paid(0), reused(20, 11), paid(CALM_MS), reused(CALM_MS, 11)]).rules, [])
  t.same(payment([paid(CALM_MS), { ...paid(CALM_MS), amount: 11 }]).rules, ['success without effect'], "the first body's answer is not the second's")
  t.same(payment([reused(0, 10), paid(CALM_MS)]).rules, ['refusal without cause'])

  const displaced = [paid(0), reused(100, 11), reused(CALM_MS, 10), reused(CALM_MS, 11)]
  t.same(payment(displaced).rules, ['refusal without cause', 'unsettled'])
  t.same(payment(displaced, [ROW], [fault('wipe', 50)]), { rules: [], allowances: { ...NOTHING_ALLOWED, displacedAfterWipe: 1 } })
})

t.test('settling', async t => {
  t.same(payment([paid(0)]).rules, ['unsettled'], 'not asked once faults had stopped')
  t.same(payment([paid(0), at(CALM_MS, 409, 'idempotency_key_in_progress')]).rules, ['unsettled'])
  t.same(payment([reused(CALM_MS, 10), reused(CALM_MS, 11)], []).rules, ['unsettled'], 'no request may use the key')
})

t.test('refunds', async t => {
  const row = (id: string, amount: number) => effect('refund', id, { key: undefined, paymentId: 'p', amount })
  const refund = (exchange: Exchange) => operation('refund', [exchange], { key: `r${exchange.amount}`, paymentId: 'p' })
  const refunded = (refundId: string, amount: number) => refund(success(CALM_MS, { refundId }, amount))
  const rules = (refunds: Operation[], rows: Effect[]) => judge([operation('payment', [paid(CALM_MS)]), ...refunds], [ROW, ...rows]).rules

  t.same(rules([refunded('a', 4), refunded('b', 6), refund(exceeds(CALM_MS, 1))], [row('a', 4), row('b', 6)]), [])
  t.same(rules([refunded('a', 4), refunded('b', 7)], [row('a', 4), row('b', 7)]), ['refunds exceed payment'])
  t.same(rules([refunded('a', 4)], [row('a', 4), row('b', 4)]), ['effect repeated'])
  t.same(rules([refunded('a', 4), refund(exceeds(CALM_MS, 6))], [row('a', 4)]), ['refusal without cause'])
  t.same(rules([refund(exceeds(CALM_MS, 6))], [row('a', 6)]), ['unsettled'], 'refused although it was made')
})

t.test('steps', async t => {
  const charges = (suffix: string, amount = 10) => ['hold', 'capture'].map(step => effect('steps', step + suffix, { step, amount }))
  const charged = (sentAtMs: number, suffix: string, amount = 10) => success(sentAtMs, { hold: `hold${suffix}`, capture: `capture${suffix}` }, amount)
  const once = [operation('steps', [charged(0, '1'), charged(CALM_MS, '1')])]
  t.same(judge(once, charges('1')).rules, [])
  t.same(judge(once, charges('1').slice(0, 1)).rules, ['success without effect'])
  t.same(judge(once, [...charges('1'), charges('2')[0]], [fault('wipe', 50)]).rules, ['effect repeated'], 'a wipe excuses no second charge')

  const changed = [operation('steps', [charged(0, '1'), charged(CALM_MS, '2', 11), reused(CALM_MS + 20, 10)])]
  const both = [...charges('1'), ...charges('2', 11)]
  t.same(judge(changed, both).rules, ['effect repeated', 'successes differ', 'refusal without cause'])
  t.same(judge(changed, both, [fault('wipe', 50)]), { rules: [], allowances: { ...NOTHING_ALLOWED, repeatedAfterWipe: 1 } })
})

t.test('no fault excuses a second run of the plain route', async t => {
  const times = [100, CALM_MS]
  const operations = [operation('plain', times.map(time => success(time, { id: `${time}` })))]
  const effects = times.map(time => effect('plain', `${time}`, { exchange: time }))
  for (const kind of ['kill', 'wipe', 'restart primary', 'planned failover', 'lagging failover'] as const) {
    t.same(judge(operations, effects, [fault(kind, 500)]).rules, ['effect repeated', 'successes differ'], kind)
  }
})

const ended = (sentAtMs: number, ending: Ending, status: number, text: string) => at(sentAtMs, status, text, { ending })
const threw = (sentAtMs: number, ending: Ending = 'throw') => ended(sentAtMs, ending, 500, 'internal_error')
const entered = (sentAtMs: number) => success(sentAtMs, { id: 'e' })

t.test('a failure keeps its key until the operator resolves it', async t => {
  const failing = (exchanges: Exchange[], ids = ['e']) => judge([operation('failing', exchanges)], ids.map(id => effect('failing', id)))
  const failures = [threw(0), threw(0, 'throw first'), ended(0, 'throw sdk 429', 429, 'invalid_request'), ended(0, 'answer 504', 504, 'timed_out')]
  for (const failure of failures) {
    t.same(failing([failure, unknown(20), unknown(CALM_MS), entered(RECONCILED_MS)]),
      { rules: [], allowances: { ...NOTHING_ALLOWED, unknownAfterFailure: 1 } }, failure.ending)
    t.same(failing([failure, entered(CALM_MS)]).rules, ['failure not kept'], failure.ending)
  }
  t.same(failing([threw(0), entered(CALM_MS)], ['first', 'e']).rules, ['effect repeated', 'failure not kept'])
  t.same(failing([threw(0), threw(20, 'throw first'), unknown(CALM_MS), entered(RECONCILED_MS)]).rules, ['failure not kept'])
  t.same(failing([threw(0), unknown(CALM_MS), unknown(RECONCILED_MS)]).rules, ['unresolved'], 'a key that was not listed')
  t.same(failing([ended(0, 'throw', 0, ''), unknown(CALM_MS), entered(RECONCILED_MS)]).rules, [], 'a failure that nobody heard')
  t.same(failing([threw(0, 'succeed'), entered(CALM_MS)]).rules, ['unexpected answer'], "another request's failure")

  for (const refusal of [ended(0, 'throw own 429', 429, 'invalid_request'), ended(0, 'release', 402, 'payment_required')]) {
    t.same(failing([refusal, entered(CALM_MS)]).rules, [], `${refusal.ending} frees the key`)
    t.same(failing([refusal, unknown(CALM_MS), entered(RECONCILED_MS)]).rules, ['unknown without cause', 'unsettled'])
    t.same(failing([refusal, { ...refusal, sentAtMs: 20, replayed: true }, entered(CALM_MS)]).rules, ['unexpected answer'], 'and is not stored')
  }
})

t.test('writes in transactions', async t => {
  const rules = (kind: Kind, first: Exchange, writers: number[], faults: Fault[] = []) => judge(
    [operation(kind, [first, entered(CALM_MS)])],
    writers.map((exchange, i) => effect(kind, i === 0 ? 'e' : 'again', { exchange })),
    faults
  ).rules
  const commitFailed = (ending: Ending) => ended(0, ending, 500, 'idempotency_commit_failed')
  t.same(rules('defer', commitFailed('bad statement'), [CALM_MS]), [])
  t.same(rules('defer', commitFailed('bad statement'), [0]), ['failed write committed'])
  t.same(rules('defer', commitFailed('succeed'), [CALM_MS]), ['commit failed without cause'])
  t.same(rules('defer', commitFailed('succeed'), [CALM_MS], [fault('reset', 5, 0)]), [])
  t.same(rules('defer', at(0, 503, 'idempotency_store_unavailable'), [CALM_MS, 0], [fault('reset', 5, 0)]), ['effect repeated'])
  t.same(rules('record', threw(0), [0]), [], 'a step that committed before its handler threw')
  t.same(rules('record', threw(0), [CALM_MS, 0]), ['effect repeated'])
  t.same(rules('record', threw(0, 'roll back'), [0]), ['failed write committed'])
})

t.test('orders whose client never retries', async t => {
  for (const kind of ['order', 'txOrder'] as const) {
    const charge = effect(kind, 'c', { step: 'charge' })
    const order = effect(kind, 'o', { step: 'order', chargeId: 'c' })
    const rules = (effectsBeforeAskingAgain: Effect[], effects = effectsBeforeAskingAgain) => {
      const exchanges = [threw(0), success(CALM_MS, { id: 'o', chargeId: 'c' })]
      return judge([operation(kind, exchanges)], effects, [], { effectsBeforeAskingAgain }).rules
    }
    t.same(rules([charge, order]), [])
    t.same(rules([], [charge, order]), [], 'a request that charged nothing needs no order')
    t.same(rules([charge], [charge, order]), ['charge without order'], 'only a retry finished it')
    t.same(rules([charge, order, { ...order, id: 'again' }]), ['effect repeated'])
    t.same(rules([charge, order, { ...charge, id: 'again' }]), ['effect repeated', 'charge without order'])
    t.same(rules([order]), ['order without charge', 'success without effect'])
    t.same(rules([charge, { ...order, chargeId: 'other' }]), ['order without charge', 'charge without order'])
    t.same(rules([charge, { ...order, exchange: 0 }]), kind === 'txOrder' ? ['failed write committed'] : [],
      'a throw undoes a write through tx, and not a step that has committed')
  }
})

t.test('without a failure, an unknown outcome needs a fault that hit its owner', async t => {
  const passing = (faults: Fault[]) =>
    judge([operation('plain', [at(1000, 0, ''), unknown(2000), success(CALM_MS, { id: 'e' })])], [effect('plain', 'e')], faults).rules
  t.same(passing([fault('freeze', 1050, 0)]), [])
  t.same(passing([fault('restart redis', 1050)]), [])
  t.same(passing([]), ['unknown without cause'])
  t.same(passing([fault('freeze', 1050, 1)]), ['unknown without cause'], 'on the instance that only reported it')
  t.same(passing([fault('freeze', 500, 0), fault('freeze', 1500, 0)]), ['unknown without cause'], 'before and after the handler')
  t.same(passing([fault('wipe', 1050)]), ['unknown without cause'], 'a wipe leaves no record to be unknown')

  t.same(judge(
    [operation('plain', [at(1000, 409, 'idempotency_key_in_progress'), unknown(1008), entered(CALM_MS)])],
    [effect('plain', 'e', { exchange: CALM_MS })],
    [fault('freeze', 1001, 0)]
  ).rules, ['unknown without cause'], 'a duplicate that never owned the key')

  const lasting = (faults: Fault[], text = '') =>
    judge([operation('plain', [at(1000, 0, text), unknown(CALM_MS), entered(RECONCILED_MS)])], [effect('plain', 'e')], faults)
  t.same(lasting([fault('kill', 1005, 0)]), { rules: [], allowances: { ...NOTHING_ALLOWED, unknownAfterKill: 1 } })
  t.same(lasting([fault('kill', 1000, 0)], 'ECONNREFUSED').rules,
    ['unknown without cause', 'unsettled'], 'a request that never arrived owned nothing')
  t.same(lasting([fault('freeze', 1005, 0)]).rules, ['unsettled'], 'an owner that lived has to finish')
  t.same(payment([at(0, 0, ''), unknown(20), paid(CALM_MS)], [ROW], [fault('kill', 5, 0)]).rules, ['unexpected answer'], 'a payment is never unknown')
})
