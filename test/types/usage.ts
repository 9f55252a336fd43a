// Compiled, never run. Each `@ts-expect-error` fails the build if its line compiles.
import type { TypeBoxTypeProvider } from '@fastify/type-provider-typebox'
import { Type } from '@sinclair/typebox'
import Fastify, { type FastifyRequest } from 'fastify'
import idempotency, {
  type IdempotencyContext, IdempotencyError, type IdempotencyEvent, idempotencyPlugin, type IdempotencyRouteOptions,
  type IdempotencyStore, type KeyReport, memoryStore, postgresStore, type ProblemCode, redisStore
} from 'fastify-idempotency-key'
import { storeContract } from 'fastify-idempotency-key/testing'
import { Cluster, Redis } from 'ioredis'
import { Client, Pool } from 'pg'

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends (<T>() => T extends B ? 1 : 2) ? true : false
/** Compiles only for exactly this type, so `any` does not pass. */
declare function exactly<Expected> (): <Actual>(value: Actual, ...mismatch: Same<Actual, Expected> extends true ? [] : [never]) => void
// @ts-expect-error
exactly<string>()(JSON.parse(''))

const app = Fastify()

// Options
app.register(idempotency)
Fastify({ http2: true }).register(idempotency, { store: 'memory' })
app.register(idempotencyPlugin, {
  store: 'postgres',
  methods: ['POST', 'PUT'] as const,
  onAbandoned: 'rerun',
  scope: async request => request.ip,
  shouldStore: statusCode => statusCode < 500,
  errorResponse (problem, request) {
    exactly<ProblemCode>()(problem.error)
    exactly<FastifyRequest>()(request)
    return { code: problem.error }
  }
})
// @ts-expect-error
app.register(idempotency, { store: 'mysql' })
// @ts-expect-error
app.register(idempotency, { ttl: 1000 })
// @ts-expect-error
app.register(idempotency, { ttlMs: '1h' })
// @ts-expect-error
app.register(idempotency, { scope: () => ({ id: 1 }) })
// @ts-expect-error
app.register(idempotency, { shouldStore: async () => true })
// @ts-expect-error
app.register(idempotency, { store: { claim: async () => null } })

// Stores
exactly<IdempotencyStore>()(postgresStore(new Pool(), { table: 'keys', migrate: false }))
redisStore(new Redis(), { prefix: 'keys:' })
redisStore(new Cluster([]))
storeContract.map(({ run }) => run(memoryStore({ maxRecords: 10 })))
// @ts-expect-error
postgresStore(new Client())
// @ts-expect-error
redisStore(new Pool())
// @ts-expect-error
redisStore(new Redis(), { table: 'keys' })

// Route config
app.post('/', { config: { idempotency: false } }, () => '')
app.put('/', { config: { idempotency: { transactional: true, key: (request: FastifyRequest<{ Body: { id: string } }>) => request.body.id } } }, () => '')
// Fastify infers the type of `config`, so an unknown member shows only with `satisfies`, or at start-up.
// @ts-expect-error
app.post('/', { config: { idempotency: { store: 'memory' } satisfies IdempotencyRouteOptions } }, () => '')
// @ts-expect-error
app.post('/', { config: { idempotency: { waitMs: '1s' } } }, () => '')
// @ts-expect-error
app.post('/', { config: { idempotency: { onAbandoned: 'retry' } } }, () => '')

// The request, with a type provider
app.withTypeProvider<TypeBoxTypeProvider>().post('/', {
  schema: { body: Type.Object({ amount: Type.Number() }), response: { 201: Type.Object({ id: Type.String() }) } },
  config: { idempotency: { scope: request => request.ip } }
}, async (request, reply) => {
  exactly<number>()(request.body.amount)
  exactly<IdempotencyContext | null>()(request.idempotency)
  // @ts-expect-error
  request.idempotency = null

  const { step, tx, operationId } = request.idempotency!
  exactly<{ id: string, aborted: boolean }>()(await step('charge', async ({ key, signal }) => ({ id: key, aborted: signal.aborted })))
  exactly<Array<{ id: number }>>()((await tx.query<{ id: number }>('SELECT $1', [1])).rows)
  // @ts-expect-error
  tx.release()
  // @ts-expect-error
  reply.code(201).send({ id: 1 })
  return reply.code(201).send({ id: operationId })
})

// `resume` is for a route only
app.post('/', {
  config: {
    idempotency: {
      async resume ({ scope }, context) {
        exactly<string | undefined>()(scope)
        exactly<IdempotencyContext>()(context)
        return { statusCode: 201, body: {} }
      }
    }
  }
}, () => '')
// @ts-expect-error
app.post('/', { config: { idempotency: { resume: async () => ({ body: {} }) } } }, () => '')
// @ts-expect-error
app.register(idempotency, { store: 'memory', resume: async () => ({ statusCode: 201 }) })

// Outside HTTP
export async function consume (error: unknown): Promise<void> {
  const { run } = app.idempotency
  const job = { name: 'order.created', key: 1, scope: null }
  const { value, replayed } = await run({ ...job, payload: {}, onAbandoned: 'rerun' }, async context => {
    exactly<IdempotencyContext>()(context)
    return { id: await context.step('charge', () => 7) }
  })
  exactly<{ id: number }>()(value)
  exactly<boolean>()(replayed)
  exactly<string>()((await run({ ...job, scope: 7 }, ({ key }) => key)).value)
  if (error instanceof IdempotencyError) exactly<number>()(error.statusCode)
  // @ts-expect-error
  await run({ name: 'order.created', key: 1 }, () => 1)
  // @ts-expect-error
  await run({ ...job, scope: undefined }, () => 1)
  // @ts-expect-error
  await run({ ...job, shouldStore: () => true }, () => 1)
  // @ts-expect-error
  await run({ ...job, resume: async () => ({ statusCode: 201 }) }, () => 1)
}

// The operator's handle, and events
export async function operate (event: IdempotencyEvent): Promise<void> {
  exactly<KeyReport | null>()(await app.idempotency.inspect({ key: event.key, scope: 7 }))
  for await (const report of app.idempotency.listAbandoned()) {
    const result = await app.idempotency.settle(report, { statusCode: 201, body: {} })
    if (!result.changed) exactly<'missing' | 'running' | 'completed'>()(result.state)
  }
  // @ts-expect-error
  await app.idempotency.release('key')
  // @ts-expect-error
  await app.idempotency.settle({ key: 'a' }, { body: {} })
  // @ts-expect-error
  event.outcome = 'paid'
}
