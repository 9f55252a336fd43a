import { pluginRedis, withSettings } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { compare } from '../harness/compare.js'

const contenders = [0, 1, 2].map(replicas => ({ ...withSettings(pluginRedis, { replicas }), name: `plugin-replicas-${replicas}` }))

/** The replicas run on this machine, so the figures include their CPU time and no network delay. */
export const replicas: Suite = bench => compare(bench, contenders, [
  { title: 'Redis replicas, first request', kind: 'first' },
  { title: 'Redis replicas, replay', kind: 'replay' },
  { title: 'Redis replicas, first request', kind: 'first', lone: true }
])
