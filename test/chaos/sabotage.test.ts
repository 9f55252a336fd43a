import t from 'tap'
import { type ChaosOptions, runChaos } from './chaos.js'
import { check } from './checker.js'
import { tally } from './report.js'

t.setTimeout(300_000)

// The service's transactions and constraints would hide much of the damage, so most keys go to the plain route.
async function brokenRules (options: Pick<ChaosOptions, 'store' | 'sabotage' | 'faults'>) {
  const history = await runChaos({ seed: 1, keys: 200, clients: 128, mix: { plain: 0.5, steps: 0.05 }, limitMs: 120_000, ...options })
  const rules = tally(check(history).violations, ({ rule }) => rule)
  t.comment(JSON.stringify(rules))
  return rules
}

t.test('without fencing, the checker finds work done twice', { timeout: 150_000 }, async t => {
  t.hasProps(await brokenRules({ store: 'postgres', sabotage: 'fencing', faults: 6 }), ['effect repeated', 'successes differ'])
})

t.test('without renewal, the checker finds unknown outcomes that no fault explains', { timeout: 150_000 }, async t => {
  t.hasProps(await brokenRules({ store: 'redis', sabotage: 'renewal', faults: 0 }), ['unknown without fault'])
})
