// Runs the recipes of docs/run.md. They share one build, and run side by side because most of their time is a lease's.
import { pathToFileURL } from 'node:url'
import t from 'tap'
import { cronTests } from './cron.js'
import { nestTests } from './nest.js'
import { queueTests } from './queue.js'
import { buildRecipes } from './recipes.js'

const fileOf = buildRecipes(t)

t.test('recipes', { jobs: 7, timeout: 120_000 }, async t => {
  queueTests(t, fileOf('queue'))
  cronTests(t, fileOf('cron'))
  nestTests(t, fileOf('nest'))

  t.test('the first example', async t => {
    const { app, value, replayed } = await import(pathToFileURL(fileOf('welcome')).href)
    t.teardown(() => app.close())
    const { operationId } = await app.idempotency.inspect({ name: 'user.welcome', key: 'user-7' })
    t.same({ value, replayed }, { value: { messageId: operationId }, replayed: false })
  })
})
