// The clients are the docs' own examples, so the settings that are tested are the ones that readers copy.
import formbody from '@fastify/formbody'
import Fastify from 'fastify'
import t from 'tap'
import { idempotencyPlugin } from '../../lib/index.js'
import { freshStore, STORES } from '../integration/stores.js'
import { exampleLoader } from './examples.js'

const load = exampleLoader(t, 'docs/recipes.md')

/**
 * The first request for the key `slow` runs until its duplicate is refused, and the first answer for `cut` is lost.
 * `flaky` fails once before it pays, and `unknown` fails after it has paid.
 */
async function paymentsApi (t, store) {
  const payments = []
  const statuses: Record<string, number[]> = {}
  const contentTypes = new Set()
  let onConflict: () => void
  const conflict = new Promise<void>(resolve => { onConflict = resolve })

  const app = Fastify({ forceCloseConnections: true }).register(formbody).register(idempotencyPlugin, { store, timeoutMs: 20_000 })
  t.teardown(() => app.close())
  app.addHook('onSend', (await load(t, 'stripe-hook.ts')).stopVainRetries)
  app.addHook('onSend', async (request, { statusCode }) => {
    const key = request.headers['idempotency-key'] as string
    if (statusCode === 409 && key === 'slow') onConflict()
    if (key === 'cut' && !(key in statuses)) request.socket.destroy()
    statuses[key] = [...statuses[key] ?? [], statusCode]
  })
  app.post('/payments', async (request, reply) => {
    const { key, release } = request.idempotency
    if (key === 'flaky' && !(key in statuses)) {
      release()
      throw new Error('try again')
    }
    contentTypes.add(request.headers['content-type'])
    const id = payments.push(key)
    if (key === 'slow') await conflict
    if (key === 'unknown') throw new Error('the receipt could not be sent')
    return reply.code(201).send({ id })
  })
  return { origin: await app.listen({ host: '127.0.0.1', port: 0 }), payments, statuses, contentTypes }
}

t.jobs = 3
for (const [client, contentType] of [['stripe', 'application/x-www-form-urlencoded'], ['got', 'application/json'], ['undici', 'application/json']]) {
  t.test(client, async t => {
    const { pay } = await load(t, `${client}-client.ts`)
    t.equal(pay.length, 3, 'the key has no default, so a caller that tries again cannot get a new one')
    for (const kind of STORES) {
      await t.test(kind, async t => {
        const { origin, payments, statuses, contentTypes } = await paymentsApi(t, (await freshStore(t, kind)).store)
        const payment = { amount: 10, metadata: { order: 'Zoë & co' } }
        const keys = ['slow', 'cut', 'flaky']
        const answers = await Promise.all(keys.map(key => pay(origin, payment, key, key === 'slow' ? 500 : undefined)))

        t.same(payments.toSorted(), keys.toSorted(), 'one payment each, after a timeout, a lost answer and a failure')
        t.same(answers.map(({ id }) => payments[id - 1]), keys, 'each client got its own')
        t.ok(statuses.slow.includes(409))
        t.same([statuses.cut, statuses.flaky], [[201, 201], [500, 201]])
        t.same([...contentTypes], [contentType])

        t.has(await pay(origin, { metadata: payment.metadata, amount: 10 }, 'cut'), { id: answers[1].id }, 'member order makes no difference')
        const error = await pay(origin, { ...payment, amount: 11 }, 'cut').then(() => null, error => error)
        t.match(error?.statusCode ?? error?.message, /422/, 'a mismatch is raised as an error')
        if (client === 'stripe') t.match(error.message, /^This key was used with another method/, 'with the detail as its message')
        t.same(statuses.cut.slice(3), [422], 'and not retried')

        await t.rejects(pay(origin, payment, 'unknown'))
        t.same(statuses.unknown, [500, 500], 'the client stops once it is told that the outcome is unknown')
        t.same(payments.slice(3), ['unknown'], 'and has paid once')
      })
    }
  })
}
