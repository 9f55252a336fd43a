import { metrics } from '@opentelemetry/api'
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics'
import Fastify from 'fastify'
import t from 'tap'
import { idempotencyPlugin } from '../../lib/index.js'
import { exampleLoader } from './examples.js'

const load = exampleLoader(t, 'docs/operations.md')

t.test('Prometheus and OpenTelemetry count outcomes', async t => {
  const reader = new class extends MetricReader {
    async onForceFlush () {}
    async onShutdown () {}
  }()
  metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }))
  await load(t, 'opentelemetry.ts')
  const { app } = await load(t, 'prometheus.ts')
  for (let i = 0; i < 3; i++) await app.inject({ method: 'POST', url: '/payments', headers: { 'idempotency-key': 'a' } })

  const { body } = await app.inject('/metrics')
  t.match(body, 'idempotency_duration_seconds_count{outcome="executed",method="POST",route="/payments"} 1')
  t.match(body, 'idempotency_duration_seconds_count{outcome="replayed",method="POST",route="/payments"} 2')

  const [{ dataPoints }] = (await reader.collect()).resourceMetrics.scopeMetrics[0].metrics
  t.same(dataPoints.map(({ attributes, value }) => [attributes['idempotency.outcome'], value.count]), [['executed', 1], ['replayed', 2]])
})

t.test('the reconciliation job releases only a key whose charge can never exist', async t => {
  const { reconcile } = await load(t, 'reconcile.ts')
  const charges = new Map<string, string>()
  const provider = Fastify().get('/charges/:reference', async (request: any, reply) => {
    const status = charges.get(request.params.reference)
    return reply.code(status === undefined ? 404 : status === 'outage' ? 503 : 200).send({ id: 'ch_1', status })
  })
  t.teardown(() => provider.close())
  const providerUrl = await provider.listen({ host: '127.0.0.1', port: 0 })

  const cases = {
    outage: { status: 'outage', state: 'abandoned' },
    'reply lost': { status: 'succeeded', state: 'completed' },
    recorded: { status: 'succeeded', step: 'charge', state: 'completed' },
    declined: { status: 'failed', state: undefined },
    'still on its way': { state: 'abandoned' },
    pending: { status: 'pending', state: 'abandoned' },
    'recorded and then failed': { status: 'failed', step: 'charge', state: 'abandoned' },
    'another step': { status: 'succeeded', step: 'payout', state: 'abandoned' },
    'another route': { status: 'failed', url: '/refunds', state: 'abandoned' }
  } as Record<string, { status?: string, step?: string, url?: string, state?: string }>

  const app = Fastify().register(idempotencyPlugin, { store: 'memory' })
  t.teardown(() => app.close())
  for (const url of ['/payments', '/refunds']) {
    app.post(url, async ({ idempotency: { key, operationId, step } }) => {
      if (cases[key].status) charges.set(operationId, cases[key].status)
      if (cases[key].step) await step(cases[key].step, () => ({ id: 'ch_1' }))
      throw new Error('failed')
    })
  }
  const pay = (key: string) => app.inject({ method: 'POST', url: cases[key].url ?? '/payments', headers: { 'idempotency-key': key } })
  for (const key of Object.keys(cases)) await pay(key)

  const left = await reconcile(app.idempotency, providerUrl)
  for (const [key, { state }] of Object.entries(cases)) t.equal((await app.idempotency.inspect({ key }))?.state, state, key)
  t.same(left.map(({ key }) => key), Object.keys(cases).filter(key => cases[key].state === 'abandoned'))
  t.has(await pay('reply lost'), { statusCode: 201, body: '{"chargeId":"ch_1"}' })
})
