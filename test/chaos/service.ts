// One process of a chaos run: the real service, and three more routes.
import { randomUUID } from 'node:crypto'
import { appendFileSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'
import type { FastifyInstance } from 'fastify'
import { buildApp } from '../../app.js'
import { loadConfig } from '../../plugins/config.js'
import { callProvider } from '../integration/provider.js'
import { type Effect, nowMs } from './history.js'
import { type Sabotage, sabotage } from './sabotage.js'
import { PLAIN_HANDLER_MS, STEPS } from './settings.js'

type Paying = { Body: { amount: number } }

const { PROVIDER_URL, LEDGER_FILE, SABOTAGE } = process.env

async function chaosRoutes (app: FastifyInstance) {
  app.post<Paying>('/steps', { config: { idempotency: { transactional: false } } }, async ({ account, body: { amount }, idempotency }, reply) => {
    const reference = JSON.stringify({ account, key: idempotency.key, amount })
    const answer: Record<string, unknown> = { amount }
    for (const step of STEPS) answer[step] = (await idempotency.step(step, context => callProvider(`${PROVIDER_URL}/${step}`, reference, context))).id
    return reply.code(201).send(answer)
  })

  // No transaction, constraint or signal stands behind this effect. It has only the plugin's default policy.
  app.post<Paying>('/plain', { config: { idempotency: { transactional: false, onAbandoned: 'refuse' } } }, async (request, reply) => {
    const { account, body: { amount }, idempotency: { key }, headers } = request
    await sleep(PLAIN_HANDLER_MS / 4)
    const effect: Effect = { kind: 'plain', id: randomUUID(), account, key, amount, exchange: Number(headers['x-exchange']), atMs: nowMs() }
    appendFileSync(LEDGER_FILE, `${JSON.stringify(effect)}\n`)
    await sleep(PLAIN_HANDLER_MS * 3 / 4)
    return reply.code(201).send({ id: effect.id, amount })
  })

  app.get('/probe', { config: { public: true } }, async () => ({ record: await app.idempotency.inspect({ key: 'probe' }) }))
}

process.on('disconnect', () => process.exit())

const config = loadConfig(process.env)
if (SABOTAGE !== undefined) sabotage(config.IDEMPOTENCY_STORE, SABOTAGE as Sabotage)
buildApp(config).register(chaosRoutes).listen({ host: config.HOST, port: config.PORT }).then(() => process.send('listening'), error => {
  console.error(error)
  process.exit(1)
})
