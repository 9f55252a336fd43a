import { once } from 'node:events'
import { createServer } from 'node:http'
import { json } from 'node:stream/consumers'
import { Queue } from 'bullmq'
import { redisDatabase } from '../support/servers.js'
import { until } from '../support/until.js'
import { recipeDatabase, startRecipe } from './recipes.js'

/** A provider that has forgotten every key, so each POST that it accepts is a new charge. */
async function forgetfulProvider (t) {
  const provider = { url: '', charges: [], nextReply: 'success' }
  const server = createServer(async (request, response) => {
    if (request.method === 'GET') {
      return response.end(JSON.stringify(provider.charges.filter(({ reference }) => request.url.endsWith(reference))))
    }
    const reply = provider.nextReply
    provider.nextReply = 'success'
    if (reply === 'decline') return response.writeHead(402).end()
    const charge = { ...await json(request) as object, id: `ch_${provider.charges.length + 1}` }
    provider.charges.push(charge)
    if (reply !== 'none') response.writeHead(reply === 'error' ? 500 : 201).end(JSON.stringify(charge))
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  t.teardown(() => server.close().closeAllConnections())
  provider.url = `http://127.0.0.1:${(server.address() as any).port}`
  return provider
}

async function queueRig (t, file: string) {
  const [database, redis, provider] = await Promise.all([recipeDatabase(t), redisDatabase(t), forgetfulProvider(t)])
  const queue = new Queue('orders', { connection: { url: redis.url } })
  t.teardown(() => queue.close())
  const env = { DATABASE_URL: database.url, REDIS_URL: redis.url, PROVIDER_URL: provider.url, PGAPPNAME: 'worker' }

  return {
    database,
    provider,
    startWorker: () => startRecipe(t, file, env),
    add: (data: object, options = {}) => queue.add('charge', data, options),
    async ended (job) {
      await until(async () => ['completed', 'failed'].includes(await job.getState()), 40_000)
      return queue.getJob(job.id)
    },
    async assertPaidOnce (t) {
      t.same(provider.charges.map(({ id, cents }) => ({ id, cents })), [{ id: 'ch_1', cents: 500 }], 'there is one charge')
      t.same(await database.rows('SELECT * FROM receipts'), [{ order_id: 1, charge_id: 'ch_1' }], 'and one receipt')
    }
  }
}

const ORDER = { orderId: 1, cents: 500 }

export function queueTests (t, file: string): void {
  for (const moment of ['during the charge', 'between the charge and the commit']) {
    t.test(`BullMQ: a worker is killed ${moment}`, async t => {
      const { database, provider, startWorker, add, ended, assertPaidOnce } = await queueRig(t, file)
      const isDuringCharge = moment === 'during the charge'
      if (isDuringCharge) provider.nextReply = 'none'
      const unblock = await database.blockWrites('receipts')
      const first = await startWorker()
      const job = await add(ORDER)
      await until(() => isDuringCharge ? provider.charges.length > 0 : database.blockedWriter('receipts'))
      await first.kill()
      await unblock()

      const second = await startWorker()
      t.match(await ended(job), { returnvalue: { chargeId: 'ch_1' }, stalledCounter: 1, attemptsStarted: 2 })
      t.match(second.logs.find(line => line.idempotency?.outcome === 'recovered'), { run: 'order.placed' })
      await assertPaidOnce(t)
    })
  }

  t.test('BullMQ: failures and duplicate jobs', async t => {
    const { provider, startWorker, add, ended, assertPaidOnce } = await queueRig(t, file)
    const worker = await startWorker()
    provider.nextReply = 'error'
    t.match(await ended(await add(ORDER, { attempts: 2 })), { returnvalue: { chargeId: 'ch_1' }, attemptsMade: 2 })
    t.same((await ended(await add({ ...ORDER, sentAt: 2 }))).returnvalue, { chargeId: 'ch_1' }, 'a second job replays')
    t.match((await ended(await add({ ...ORDER, cents: 600 }))).failedReason, /another payload/)

    provider.nextReply = 'decline'
    for (let i = 0; i < 2; i++) t.strictSame((await ended(await add({ ...ORDER, orderId: 2 }))).returnvalue, { chargeId: null })
    await assertPaidOnce(t)
    t.equal(await worker.close(), 0, 'closing the app stops the worker')
  })
}
