import t from 'tap'
import { type ChaosOptions, runChaos } from './chaos.js'
import { check } from './checker.js'
import { tally } from './report.js'

t.setTimeout(600_000)

// The service's transactions and constraints would hide much of the damage, so most keys go to the plain route.
async function brokenRules (options: Pick<ChaosOptions, 'store' | 'sabotage' | 'faults' | 'mix' | 'resumeLimitMs'>) {
  const history = await runChaos({ seed: 1, keys: 200, clients: 128, mix: { plain: 0.5, steps: 0.05 }, limitMs: 120_000, ...options })
  // A busy machine stalls so often that stalls would explain every unknown outcome, so only injected faults count here.
  const faults = history.faults.filter(({ kind }) => kind !== 'stall')
  const rules = tally(check({ ...history, faults }).violations, ({ rule }) => rule)
  t.comment(JSON.stringify(rules))
  return rules
}

t.test('without fencing, the checker finds work done twice', { timeout: 150_000 }, async t => {
  t.hasProps(await brokenRules({ store: 'postgres', sabotage: 'fencing', faults: 6 }), ['effect repeated', 'successes differ'])
})

t.test('without renewal, the checker finds unknown outcomes that no fault explains', { timeout: 150_000 }, async t => {
  t.hasProps(await brokenRules({ store: 'postgres', sabotage: 'renewal', faults: 0 }), ['unknown without cause'])
})

t.test("when 'keep' is broken, the checker finds failed requests that took effect again", { timeout: 150_000 }, async t => {
  const rules = await brokenRules({ store: 'postgres', sabotage: 'keep', faults: 0, mix: { failing: 1 } })
  t.hasProps(rules, ['effect repeated', 'failure not kept'])
})

t.test('without the resume queue, the checker finds charges that have no order', { timeout: 150_000 }, async t => {
  const mix = { order: 0.5, txOrder: 0.5 }
  const rules = await brokenRules({ store: 'postgres', sabotage: 'resume', faults: 0, mix, resumeLimitMs: 1000 })
  t.hasProps(rules, ['charge without order'])
})
