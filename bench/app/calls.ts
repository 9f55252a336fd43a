// The load of the `run` suite. It is made inside the contender's process, because these calls do not come over HTTP.
import { randomUUID } from 'node:crypto'
import type { FastifyInstance } from 'fastify'
import { noise } from './payloads.js'
import { counters } from './probe.js'
import type { Settings } from './settings.js'

export interface CallLoad {
  /** Roughly the size of the payload, and of the value, as JSON. */
  readonly bytes: number
  readonly inFlight: number
  readonly seconds: number
  /** Cycle through this many keys. Without it, every call has a new key. */
  readonly keyCount?: number
}

export interface CallTurn {
  readonly calls: number
  readonly perSecond: number
  readonly p50Ms: number
  readonly p99Ms: number
}

type Order = { customer: string, lines: object[] }
type Receipt = { key: string, order: Order }
type Call = (key: string, order: Order) => Promise<Receipt>

async function work (key: string, order: Order): Promise<Receipt> {
  counters.executions++
  return { key, order }
}

async function callerOf (app: FastifyInstance, settings: Settings): Promise<Call> {
  if (settings.protection === 'plugin') {
    const { run } = app.idempotency
    return async (key, payload) => (await run({ name: 'order', key, scope: null, payload }, () => work(key, payload))).value
  }
  const { makeIdempotent } = await import('@aws-lambda-powertools/idempotency')
  const { powertoolsOptions } = await import('./powertools.js')
  const once = makeIdempotent(({ key, body }: { key: string, body: Order }) => work(key, body), await powertoolsOptions(settings))
  return (key, body) => once({ key, body })
}

const LINE_BYTES = 50

function orderOf (bytes: number): Order {
  const words = noise(bytes).toString('base64url')
  const lineOf = (i: number): object => ({ sku: words.slice(12 * i, 12 * i + 12), quantity: 1 + i % 9, cents: 1000 + i })
  const lines = Array.from({ length: bytes / LINE_BYTES }, (_, i) => lineOf(i))
  // It is parsed, as a queue's message would be.
  return JSON.parse(JSON.stringify({ customer: 'cus_8f14e45f', lines }))
}

/** `POST /calls` makes calls for a time. `POST /calls/keys` first uses the keys that a turn of replays cycles through. */
export async function declareCalls (app: FastifyInstance, settings: Settings): Promise<void> {
  const call = await callerOf(app, settings)
  const config = { idempotency: false }
  let keys: string[] = []

  app.post<{ Body: CallLoad }>('/calls/keys', { config }, async ({ body: { bytes, keyCount = 0 } }) => {
    const order = orderOf(bytes)
    keys = Array.from({ length: keyCount }, () => randomUUID())
    await Promise.all(keys.map(key => call(key, order)))
    const acceptsChange = await call(keys[0]!, { ...order, customer: 'another' }).then(() => true, () => false)
    if (acceptsChange) throw new Error('A changed payload was not refused')
    return {}
  })

  app.post<{ Body: CallLoad }>('/calls', { config }, async ({ body: { bytes, inFlight, seconds, keyCount } }): Promise<CallTurn> => {
    const order = orderOf(bytes)
    const latencies: number[] = []
    const startMs = performance.now()
    let calls = 0
    await Promise.all(Array.from({ length: inFlight }, async () => {
      for (let nowMs = performance.now(); nowMs < startMs + 1000 * seconds;) {
        const key = keyCount === undefined ? randomUUID() : keys[calls % keyCount]!
        const sentMs = nowMs
        calls++
        const receipt = await call(key, order)
        if (receipt.key !== key || receipt.order.lines.length !== order.lines.length) throw new Error('A call got the wrong value')
        latencies.push((nowMs = performance.now()) - sentMs)
      }
    }))
    const perSecond = 1000 * calls / (performance.now() - startMs)
    const sorted = Float64Array.from(latencies).sort()
    return { calls, perSecond, p50Ms: sorted[Math.floor(calls * 0.5)]!, p99Ms: sorted[Math.floor(calls * 0.99)]! }
  })
}
