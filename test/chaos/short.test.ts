import t from 'tap'
import { runChaos } from './chaos.js'
import { check } from './checker.js'
import type { FaultKind } from './history.js'
import { summarize } from './report.js'
import { USUAL_MIX } from './workload.js'

t.setTimeout(300_000)

// Failovers take too long for this file. They are in test/engines/chaos-failovers.test.ts.
const ON_POSTGRES: FaultKind[] = ['kill', 'freeze', 'reset', 'refuse', 'hang', 'restart postgres']
const FAULT_KINDS = { postgres: ON_POSTGRES, redis: [...ON_POSTGRES, 'restart redis', 'wipe'] as FaultKind[] }

for (const store of ['postgres', 'redis'] as const) {
  t.test(`${store}: a short run under faults breaks no rule`, { timeout: 150_000 }, async t => {
    const faultKinds = FAULT_KINDS[store]
    const history = await runChaos({
      store, seed: 1, keys: 1500, faults: faultKinds.length, faultKinds, clients: 64, limitMs: 120_000, encrypt: store === 'postgres'
    })
    const result = check(history)
    t.same(result.violations.slice(0, 3), [])

    const { keys, faultsByKind, effects, answers, operator, sharedRows, resumedOrders } = summarize(history, result)
    t.ok(keys >= 1500, 'it used all its keys')
    t.hasProps(faultsByKind, faultKinds)
    t.hasProps(effects, ['payment', 'refund', ...Object.keys(USUAL_MIX[store])])
    t.ok(operator.settled > 0 && operator.released > 0, 'the operator settled some keys and released others')
    if (store === 'postgres') {
      t.ok(sharedRows > 0, 'some deferred rows shared a commit')
      t.hasProps(resumedOrders, ['order', 'txOrder'], 'resume wrote orders on both routes')
    }
    t.hasProps(answers, [
      '201', '201 replayed', 'none', '409 idempotency_key_in_progress', '422 idempotency_key_reused', '422 refund_exceeds_payment',
      '503 idempotency_store_unavailable', '500 idempotency_outcome_unknown', '402 payment_required', '504 timed_out'
    ])
  })
}
