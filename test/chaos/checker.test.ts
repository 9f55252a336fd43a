import t from 'tap'
import { check } from './checker.js'
import type { Effect, Exchange, Fault, History, Kind, Operation } from './history.js'

const CALM_MS = 100_000
const NOTHING_ALLOWED = { unknown: 0, repeatedAfterWipe: 0, displacedAfterWipe: 0 }

/** An exchange's number is its time, and it takes 10 ms. */
const at = (sentAtMs: number, status: number, text: string, more: Partial<Exchange> = {}): Exchange =>
  ({ number: sentAtMs, instance: 0, amount: 10, sentAtMs, endedAtMs: sentAtMs + 10, status, text, replayed: false, ...more })
const success = (sentAtMs: number, ids: object, amount = 10) => at(sentAtMs, 201, JSON.stringify({ ...ids, amount }), { amount })
const paid = (sentAtMs: number, paymentId = 'p') => success(sentAtMs, { paymentId })
const reused = (sentAtMs: number, amount: number) => at(sentAtMs, 422, 'idempotency_key_reused', { amount })
const unknown = (sentAtMs: number) => at(sentAtMs, 500, 'idempotency_outcome_unknown', { instance: 1 })
const exceeds = (sentAtMs: number, amount: number) => at(sentAtMs, 422, 'refund_exceeds_payment', { amount })

const operation = (kind: Kind, exchanges: Exchange[], more: Partial<Operation> = {}): Operation => ({ kind, account: 'north', key: 'k', exchanges, ...more })
const effect = (kind: Kind, id: string, more: Partial<Effect> = {}): Effect => ({ kind, id, account: 'north', key: 'k', amount: 10, ...more })
const fault = (kind: Fault['kind'], fromMs: number, instance?: number): Fault => ({ kind, instance, fromMs, untilMs: fromMs + 1 })
const ROW = effect('payment', 'p')

function judge (operations: Operation[], effects: Effect[], faults: Fault[] = [], crashes: string[] = []) {
  const history: History = { operations, effects, faults, crashes, calmAtMs: CALM_MS, plainHoldsMs: 100 }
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
  t.same(judge([], [], [], ['TypeError']).rules, ['process crashed'])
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

t.test('the plain route runs again only across a wipe', async t => {
  const runs = (times: number[], faults: Fault[]) => judge(
    [operation('plain', times.map(time => success(time, { id: `${time}` })))],
    times.map(time => effect('plain', `${time}`, { exchange: time, atMs: time + 5 })),
    faults
  )
  t.same(runs([100, CALM_MS], [fault('kill', 500, 0)]).rules, ['effect repeated', 'successes differ'])
  t.same(runs([100, CALM_MS], [fault('wipe', 500)]), { rules: [], allowances: { ...NOTHING_ALLOWED, repeatedAfterWipe: 1 } })
  t.same(runs([100, CALM_MS], [fault('wipe', 50)]).rules, ['effect repeated', 'successes differ'], 'a wipe before the first request')
  t.same(runs([100, 200, CALM_MS], [fault('wipe', 500), fault('wipe', 600)]).rules, ['effect repeated', 'successes differ'], 'two runs before both')
  t.same(runs([100, 101, CALM_MS], [fault('wipe', 103)]).rules, ['effect repeated'], 'three runs around one wipe')
})

t.test('an unknown outcome needs a fault that hit its owner', async t => {
  const passing = (faults: Fault[]) =>
    judge([operation('plain', [at(1000, 0, ''), unknown(2000), success(CALM_MS, { id: 'e' })])], [effect('plain', 'e')], faults).rules
  t.same(passing([fault('freeze', 1050, 0)]), [])
  t.same(passing([fault('restart redis', 1050)]), [])
  t.same(passing([]), ['unknown without fault'])
  t.same(passing([fault('freeze', 1050, 1)]), ['unknown without fault'], 'on the instance that only reported it')
  t.same(passing([fault('freeze', 500, 0), fault('freeze', 1500, 0)]), ['unknown without fault'], 'before and after the handler')
  t.same(passing([fault('wipe', 1050)]), ['unknown without fault'], 'a wipe leaves no record to be unknown')

  const refused = (effects: Effect[]) => judge(
    [operation('plain', [at(1000, 409, 'idempotency_key_in_progress'), unknown(1008), success(CALM_MS, { id: 'e' })])],
    [...effects, effect('plain', 'e', { exchange: CALM_MS, atMs: CALM_MS })],
    [fault('freeze', 1001, 0), fault('wipe', 1009)]
  ).rules
  t.same(refused([effect('plain', 'first', { exchange: 1000, atMs: 1005 })]), [], 'an owner that ran, and was then refused')
  t.same(refused([]), ['unknown without fault'], 'a duplicate that never owned the key')

  const lasting = (faults: Fault[]) => judge([operation('plain', [at(1000, 0, ''), unknown(CALM_MS)])], [], faults)
  t.same(lasting([fault('kill', 1005, 0)]), { rules: [], allowances: { ...NOTHING_ALLOWED, unknown: 1 } })
  t.same(judge([operation('plain', [at(1000, 0, 'ECONNREFUSED'), unknown(CALM_MS)])], [], [fault('kill', 1000, 0)]).rules,
    ['unknown without fault', 'unsettled'], 'a request that never arrived owned nothing')
  t.same(lasting([fault('freeze', 1005, 0)]).rules, ['unsettled'], 'an owner that lived has to finish')
  t.same(payment([at(0, 0, ''), unknown(20), paid(CALM_MS)], [ROW], [fault('kill', 5, 0)]).rules, ['unexpected answer'], 'a payment is never unknown')
})
