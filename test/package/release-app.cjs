// `node release-app.cjs <the library's entry> <store URL> [more options, as JSON]`: an app whose every run leaves a row of output.
const Fastify = require('fastify')
const { Redis } = require('ioredis')
const { Pool } = require('pg')

const [entry, url, json = '{}'] = process.argv.slice(2)
const { idempotencyPlugin, postgresStore, redisStore } = require(entry)
const store = url.startsWith('redis') ? redisStore(new Redis(url)) : postgresStore(new Pool({ connectionString: url }))
const options = JSON.parse(json, (_, value) => value?.type === 'Buffer' ? Buffer.from(value) : value)

const app = Fastify().register(idempotencyPlugin, { store, timeoutMs: 20_000, ...options })
const runs = []

async function handler ({ body, idempotency: { key, operationId, step } }) {
  runs.push(key)
  const stepKey = await step('charge', context => context.key)
  if (body.secondStepOn === entry) await step('receipt', () => entry)
  if ([body.failsOn].flat().includes(entry)) throw new Error('down')
  return { operationId, stepKey, entry }
}

app.post('/plain', handler)
app.post('/scoped', { config: { idempotency: { scope: () => 'account' } } }, handler)
app.get('/runs', async () => runs)
process.on('disconnect', () => process.exit())
app.listen({ host: '127.0.0.1', port: 0 }).then(origin => process.send(origin))
