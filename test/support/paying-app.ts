import { randomUUID } from 'node:crypto'
import Fastify, { type FastifyInstance, type FastifyRequest } from 'fastify'
import { type IdempotencyOptions, idempotencyPlugin } from '../../lib/index.js'
import { until } from './until.js'

export interface PayingAppOptions extends IdempotencyOptions {
  /** Registers the store's client. */
  connect? (app: FastifyInstance): unknown
  /** The handler's work. What it returns becomes the payment's id. */
  effect? (request: FastifyRequest): unknown
}

export const PAYMENTS_TABLE = 'CREATE TABLE payments (id serial PRIMARY KEY, key text NOT NULL)'

/** An effect for a transactional route. No constraint backs it up, so a second run leaves a second row. */
export async function insertPayment ({ idempotency }: FastifyRequest) {
  return (await idempotency.tx.query('INSERT INTO payments (key) VALUES ($1) RETURNING id', [idempotency.key])).rows[0].id
}

/** A listening app with one protected route, which counts its runs and can be paused after its effect. */
export async function payingApp (t, { connect, effect, ...options }: PayingAppOptions) {
  const app = Fastify({ forceCloseConnections: true })
  const runs = new Map<string, number>()
  const pauses = new Map<string, () => Promise<void>>()
  t.teardown(() => app.close())

  await connect?.(app)
  app.register(idempotencyPlugin, options)
  app.post('/payments', async (request, reply) => {
    const { key } = request.idempotency
    runs.set(key, (runs.get(key) ?? 0) + 1)
    const pause = pauses.get(key)
    pauses.delete(key)
    const payment = await effect?.(request) ?? randomUUID()
    await pause?.()
    return reply.code(201).send({ payment })
  })
  const origin = await app.listen({ host: '127.0.0.1', port: 0 })

  async function pay (key: string, amount = 10) {
    const startedAtMs = performance.now()
    const response = await fetch(`${origin}/payments`, {
      method: 'POST',
      headers: { 'content-type': 'application/json', 'idempotency-key': key },
      body: JSON.stringify({ amount })
    })
    const { status, headers } = response
    const body = await response.json() as { payment?: unknown, error?: string }
    return { status, body, replayed: headers.has('idempotent-replayed'), retryAfter: headers.get('retry-after'), elapsedMs: performance.now() - startedAtMs }
  }

  return {
    app,
    pay,
    runs: (key: string) => runs.get(key) ?? 0,

    /** Retries as a client is told to, and resolves to the first answer that is final. */
    payUntilAnswered: (key: string) => until(async () => {
      const answer = await pay(key)
      return answer.retryAfter === null && answer
    }),

    /** Resolves once the handler has had its effect. `finish` and `fail` let it go on, and resolve to its answer. */
    async startPaying (key: string) {
      const proceed = new Promise<(error?: Error) => void>(resolve => {
        pauses.set(key, () => new Promise((_resolve, _reject) => resolve(error => error ? _reject(error) : _resolve())))
      })
      const answer = pay(key)
      const resume = await Promise.race([proceed, answer.then(early => { throw new Error(`Answered early: ${JSON.stringify(early)}`) })])
      const ending = (error?: Error) => {
        resume(error)
        return answer
      }
      t.teardown(() => resume())
      return { finish: () => ending(), fail: () => ending(new Error('the handler failed')) }
    }
  }
}

export type PayingApp = Awaited<ReturnType<typeof payingApp>>

/** A retry gets `first` again, and the handler has run once. */
export async function assertReplayed (t, { payUntilAnswered, runs }: PayingApp, key: string, first) {
  t.equal(first.status, 201)
  t.has(await payUntilAnswered(key), { status: 201, replayed: true, body: first.body }, 'a retry gets the first answer')
  t.equal(runs(key), 1, 'the handler ran once')
}
