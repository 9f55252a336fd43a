import { deepJson, form, noise, wideJson } from '../app/payloads.js'
import { nodeIdempotency, none, pluginPostgres, pluginRedis, powertools, textbook } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { payment, type Workload } from '../harness/client.js'
import { compare, type Case } from '../harness/compare.js'

const sizes = [
  { size: '100 B', bytes: 100 },
  { size: '10 KB', bytes: 10_000 },
  // A turn completes only dozens of these, so few may be in flight when it ends.
  { size: '1 MB', bytes: 1_000_000, connections: 2, keyCount: 32 }
]

const posted = (contentType: string, body: string | Buffer): Workload => ({ ...payment, path: '/any-body', contentType, body })

function casesOn (store: string): Case[] {
  return sizes.flatMap(({ size, bytes, ...load }) => {
    const answer = { ...payment, path: `/answer/${bytes}` }
    const cases: Case[] = [
      { title: 'wide JSON body', kind: 'first', workload: posted('application/json', wideJson(bytes)) },
      { title: 'deep JSON body', kind: 'first', workload: posted('application/json', deepJson(bytes)) },
      { title: 'form body', kind: 'first', workload: posted('application/x-www-form-urlencoded', form(bytes)) },
      { title: 'binary body', kind: 'first', workload: posted('application/octet-stream', noise(bytes)) },
      { title: 'answer, first request', kind: 'first', workload: answer },
      { title: 'answer, replay', kind: 'replay', workload: answer }
    ]
    return cases.map(each => ({ ...each, ...load, title: `${store}, ${size} ${each.title}` }))
  })
}

export const payloads: Suite = async bench => {
  await compare(bench, [none, pluginRedis, nodeIdempotency, powertools], casesOn('Redis'))
  // A body never reaches the store, so only answers are tried on the second one.
  await compare(bench, [pluginPostgres, textbook], casesOn('Postgres').filter(({ title }) => title.includes('answer')))
}
