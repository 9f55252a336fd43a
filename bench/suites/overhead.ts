import { none, pluginRedis } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { payment } from '../harness/client.js'
import { compare } from '../harness/compare.js'

// Two processes with the same code differ by as much as the effect sought, so every turn gets a new one,
// and "none-again" shows the noise that is left.
const contenders = [none, { ...none, name: 'none-again' }, pluginRedis].map(contender => ({ ...contender, restarts: true }))

export const overhead: Suite = bench => compare(bench, contenders, [
  { title: 'Unprotected route, opted out', kind: 'unprotected', workload: { ...payment, path: '/opted-out' } },
  { title: 'Unprotected route, other method', kind: 'unprotected', workload: { ...payment, method: 'PUT', path: '/other-method' } }
])
