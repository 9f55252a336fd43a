// The routes that a chaos run adds to the service.
import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import type { FastifyInstance, FastifyRequest } from 'fastify'
import { Redis } from 'ioredis'
import pg from 'pg'
import {
  type IdempotencyContext, idempotencyPlugin, parseEncryptionKeys, postgresStore, redisStore, type ResumedRequest, type StepContext
} from '../../lib/index.js'
import { callProvider } from '../integration/provider.js'
import { type Effect, type Ending, type Kind, ORDER_KINDS } from './history.js'
import { appendToLedgerFile, INSERT_EFFECT, readLedgerFile } from './ledger.js'
import { randomFor } from './random.js'
import { LEASE_MS, MISHAPS, ORDER_PAUSE_MS, PLAIN_HANDLER_MS, RESUME_MISHAP_CHANCE, STEPS } from './settings.js'

type Paying = { Body: { amount: number } }

const { DATABASE_URL, PROVIDER_URL, LEDGER_FILE, SENTINEL_OPTIONS, SABOTAGE, IDEMPOTENCY_ENCRYPTION_KEYS } = process.env

const ignore = () => {}
const endingOf = ({ headers }: FastifyRequest) => headers['x-ending'] as Ending
const answerFor = ({ id, amount }: Effect) => ({ id, amount })
const errorWith = (members: object) => Object.assign(new Error('The request asked for this error.'), members)

function newEffect (kind: Kind, request: FastifyRequest<Paying>): Effect {
  const { account, body: { amount }, idempotency: { key, operationId }, headers } = request
  return { kind, id: randomUUID(), account, key, amount, operationId, exchange: Number(headers['x-exchange']) }
}

export async function chaosRoutes (service: FastifyInstance) {
  // This route has the service's own store. As on the service's routes, a failure frees its key.
  service.post<Paying>('/steps', { config: { idempotency: { onFailure: 'release', onAbandoned: 'rerun' } } }, async (request, reply) => {
    const { account, body: { amount }, idempotency } = request
    const reference = JSON.stringify({ kind: 'steps', account, key: idempotency.key, amount })
    const answer: Record<string, unknown> = { amount }
    for (const step of STEPS) {
      answer[step] = await idempotency.step(step, async context => {
        const { id } = await callProvider(`${PROVIDER_URL}/${step}`, reference, context)
        if (endingOf(request) === 'cut off') throw errorWith({})
        return id
      })
    }
    return reply.code(201).send(answer)
  })

  // The other routes have a registration of their own, so that they get the plugin's defaults and not the service's.
  await service.register(async app => {
    const onRedis = SENTINEL_OPTIONS !== undefined
    const redisOptions = SABOTAGE === 'durability' ? { durability: 'unchecked' as const } : {}
    const store = onRedis
      ? redisStore(new Redis(JSON.parse(SENTINEL_OPTIONS)).on('error', ignore), redisOptions)
      : postgresStore(app.pg.pool)
    const encryptionKeys = IDEMPOTENCY_ENCRYPTION_KEYS === undefined ? undefined : parseEncryptionKeys(IDEMPOTENCY_ENCRYPTION_KEYS)
    await app.register(idempotencyPlugin, { store, scope: request => request.account, leaseMs: LEASE_MS, encryptionKeys })
    addPlainRoutes(app)
    addReconciliation(app)
    if (!onRedis) {
      const pool = new pg.Pool({ connectionString: DATABASE_URL, max: 5, connectionTimeoutMillis: 5000 })
      pool.on('error', ignore).on('connect', client => client.on('error', ignore))
      addTransactionRoutes(app, pool)
      addOrderRoutes(app, pool)
    }

    app.get('/probe', { config: { public: true } }, () =>
      Promise.all([service, app].map(({ idempotency }) => idempotency.inspect({ key: 'probe' }))))
  })
}

/** No transaction, constraint or signal protects these effects. They have only the plugin's defaults. */
function addPlainRoutes (app: FastifyInstance) {
  app.post<Paying>('/plain', async (request, reply) => {
    const effect = newEffect('plain', request)
    await sleep(PLAIN_HANDLER_MS / 4)
    appendToLedgerFile(LEDGER_FILE, effect)
    await sleep(PLAIN_HANDLER_MS * 3 / 4)
    return reply.code(201).send(answerFor(effect))
  })

  app.post<Paying>('/failing', async (request, reply) => {
    const ending = endingOf(request)
    if (ending === 'throw first') throw errorWith({})
    if (ending === 'throw own 429') throw errorWith({ statusCode: 429, expose: true })
    if (ending === 'release') {
      request.idempotency.release()
      return reply.code(402).send({ error: 'payment_required' })
    }

    const effect = newEffect('failing', request)
    appendToLedgerFile(LEDGER_FILE, effect)
    if (ending === 'throw') throw errorWith({})
    if (ending === 'throw sdk 429') throw errorWith({ statusCode: 429 })
    if (ending === 'answer 504') return reply.code(504).send({ error: 'timed_out' })
    return reply.code(201).send(answerFor(effect))
  })
}

/** Inserts a row and records the step in one transaction on the app's own pool. */
async function insertAndRecord (pool: pg.Pool, effect: Effect, ending: Ending, { record }: StepContext) {
  const client = await pool.connect()
  try {
    await client.query('BEGIN')
    await client.query(INSERT_EFFECT, [effect])
    const result = await record(answerFor(effect), sql => client.query(sql))
    await client.query(ending === 'roll back' ? 'ROLLBACK' : 'COMMIT')
    client.release()
    return result
  } catch (error) {
    // Closing the connection rolls its transaction back.
    client.release(true)
    throw error
  }
}

function addTransactionRoutes (app: FastifyInstance, pool: pg.Pool) {
  app.post<Paying>('/record', { config: { idempotency: { onAbandoned: 'rerun' } } }, async (request, reply) => {
    const answer = await request.idempotency.step('entry', context =>
      insertAndRecord(pool, newEffect('record', request), endingOf(request), context))
    if (endingOf(request) === 'throw') throw errorWith({})
    return reply.code(201).send(answer)
  })

  app.post<Paying>('/defer', { config: { idempotency: { transactional: true, shareCommits: true } } }, async (request, reply) => {
    const effect = newEffect('defer', request)
    request.idempotency.tx.defer(INSERT_EFFECT, [effect])
    if (endingOf(request) === 'bad statement') request.idempotency.tx.defer(INSERT_EFFECT, [null])
    return reply.code(201).send(answerFor(effect))
  })
}

/** Each of these routes charges and then writes an order. Its handler and its `resume` do the same work. */
function addOrderRoutes (app: FastifyInstance, pool: pg.Pool) {
  type Order = Pick<Effect, 'kind' | 'account' | 'amount' | 'exchange' | 'isResumed'>

  async function placeOrder (order: Order, ending: Ending, { key, step, tx }: IdempotencyContext) {
    const { kind, account, amount } = order
    const chargeId = await step('charge', async context => {
      const { id } = await callProvider(`${PROVIDER_URL}/charge`, JSON.stringify({ kind, account, key, amount }), context)
      if (ending === 'cut off') throw errorWith({})
      return id
    })
    await sleep(ORDER_PAUSE_MS)

    const effect: Effect = { ...order, id: randomUUID(), key, step: 'order', chargeId }
    const answer = kind === 'txOrder'
      ? await tx.query(INSERT_EFFECT, [effect]).then(() => answerFor(effect))
      : await step('order', context => insertAndRecord(pool, effect, ending, context))
    if (ending === 'throw') throw errorWith({})
    return { ...answer, chargeId }
  }

  const random = randomFor('resume')
  for (const kind of ORDER_KINDS) {
    async function resume ({ body: { amount }, scope: account }: ResumedRequest, context: IdempotencyContext) {
      // Headers are not saved, so no client can tell `resume` how to end.
      const ending = random.chance(RESUME_MISHAP_CHANCE) ? random.pick(MISHAPS[kind].endings) : 'succeed'
      return { statusCode: 201, body: await placeOrder({ kind, account, amount, isResumed: true }, ending, context) }
    }

    app.post<Paying>(`/${kind}`, { config: { idempotency: { transactional: kind === 'txOrder', resume } } }, async (request, reply) => {
      const { account, body: { amount }, headers, idempotency } = request
      const order = { kind, account, amount, exchange: Number(headers['x-exchange']) }
      return reply.code(201).send(await placeOrder(order, endingOf(request), idempotency))
    })
  }
}

/** The operator's job: it settles each listed key whose effect is in the ledger file, and releases the others. */
function addReconciliation (app: FastifyInstance) {
  const done = { settled: 0, released: 0 }
  app.post('/reconcile', { config: { public: true, idempotency: false } }, async () => {
    const effects = new Map(readLedgerFile(LEDGER_FILE).map(effect => [effect.operationId, effect]))
    for await (const { id, operationId } of app.idempotency.listAbandoned()) {
      const effect = effects.get(operationId)
      const { changed } = effect === undefined
        ? await app.idempotency.release({ id })
        : await app.idempotency.settle({ id }, { statusCode: 201, body: answerFor(effect) })
      if (changed) done[effect === undefined ? 'released' : 'settled']++
    }
    return done
  })
}
