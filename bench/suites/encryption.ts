import { pluginPostgres, pluginRedis, withSettings } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { payment } from '../harness/client.js'
import { compare } from '../harness/compare.js'

const answers = [
  { name: 'payment', workload: payment },
  { name: '100 KB answer', workload: { ...payment, path: '/answer/100000' }, connections: 8, keyCount: 64 }
]

export const encryption: Suite = async bench => {
  for (const [store, plain] of Object.entries({ Redis: pluginRedis, Postgres: pluginPostgres })) {
    const encrypted = { ...withSettings(plain, { encrypts: true }), name: `${plain.name}-encrypted` }
    await compare(bench, [plain, encrypted], answers.flatMap(({ name, ...load }) => [
      { ...load, title: `Encryption on ${store}, ${name}, first request`, kind: 'first' },
      { ...load, title: `Encryption on ${store}, ${name}, replay`, kind: 'replay' }
    ] as const))
  }
}
