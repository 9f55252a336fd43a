import t from 'tap'
import { runChaos } from './chaos.js'
import { check } from './checker.js'
import { summarize } from './report.js'

t.setTimeout(300_000)

for (const store of ['postgres', 'redis'] as const) {
  t.test(`${store}: a short run with every kind of fault breaks no rule`, { timeout: 150_000 }, async t => {
    const history = await runChaos({ store, seed: 1, keys: 1500, faults: 8, clients: 64, limitMs: 120_000 })
    const result = check(history)
    t.same(result.violations.slice(0, 3), [])

    const { keys, faultsByKind, effects, answers } = summarize(history, result)
    t.ok(keys >= 1500, 'it used all its keys')
    t.hasProps(faultsByKind, ['kill', 'freeze', 'reset', 'refuse', 'hang', 'restart postgres', ...store === 'redis' ? ['restart redis', 'wipe'] : []])
    t.hasProps(effects, ['payment', 'refund', 'steps', 'plain'])
    t.hasProps(answers, [
      '201', '201 replayed', 'none', '409 idempotency_key_in_progress', '422 idempotency_key_reused', '422 refund_exceeds_payment',
      '503 idempotency_store_unavailable'
    ])
  })
}
