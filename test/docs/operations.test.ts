import { metrics } from '@opentelemetry/api'
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics'
import t from 'tap'
import { troubledApp } from '../integration/troubled-app.js'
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

t.test('the reconciling job settles only what it finds', async t => {
  const { reconcile } = await load(t, 'reconcile.ts')
  const { app, abandon, pay } = await troubledApp(t, { store: 'memory' })
  for (const key of ['paid', 'unknown']) await abandon(key)
  const { operationId } = await app.idempotency.inspect({ key: 'paid' })
  await reconcile(app.idempotency, async id => id === operationId ? { paymentId: 7 } : undefined)
  t.has(await pay('paid'), { statusCode: 201, body: '{"paymentId":7}' })
  t.equal((await pay('unknown')).json().error, 'idempotency_outcome_unknown')
})
