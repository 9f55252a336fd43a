// Beside other plugins, registered before and after this one.
import { Readable } from 'node:stream'
import { gunzipSync, gzipSync } from 'node:zlib'
import compress from '@fastify/compress'
import cookie from '@fastify/cookie'
import cors from '@fastify/cors'
import etag from '@fastify/etag'
import formbody from '@fastify/formbody'
import helmet from '@fastify/helmet'
import jwt from '@fastify/jwt'
import rateLimit from '@fastify/rate-limit'
import t from 'tap'
import { assertProblem, assertReplay, serve, type Setup } from './harness.js'

const TEXT = 'paid '.repeat(1000)
const GZIP = { headers: { 'accept-encoding': 'gzip' } }

for (const order of ['before', 'after']) {
  const beside = (t, plugin, options = {}, setup: Setup = {}) => serve(t, { ...setup, [order]: app => app.register(plugin, options) })

  t.test(`compress, ${order}: each client gets the encoding that it asked for`, async t => {
    for (const body of [() => TEXT, () => Readable.from([TEXT])]) {
      const { send, runs } = await beside(t, compress, {}, { handler: async (_, reply) => { reply.type('text/plain').send(body()) } })
      const [first, plain, zipped] = [await send(GZIP), await send(), await send(GZIP)]
      t.equal(gunzipSync(first.bytes).toString(), TEXT)
      t.strictSame([plain.text, plain.headers['content-encoding'], plain.replayed], [TEXT, undefined, true])
      assertReplay(t, zipped, first)
      t.equal(runs(), 1)
    }
    const { send } = await beside(t, compress)
    const first = await send()
    assertReplay(t, await send({ body: gzipSync('{"amount":10}'), headers: { 'content-encoding': 'gzip' } }), first, 'a compressed request is the same request')
  })

  t.test(`cookie, ${order}: only the first answer sets the handler's cookie`, async t => {
    const { send } = await beside(t, cookie, {}, {
      route: { preHandler: async (request, reply) => { reply.setCookie('visit', request.id) } },
      handler: async (_, reply) => reply.setCookie('receipt', 'secret').send({})
    })
    t.match((await send()).headers['set-cookie'], [/^visit=req-1/, /^receipt=secret/])
    const retry = await send()
    t.strictSame([retry.replayed, retry.headers['set-cookie']!.map(line => line.split(';')[0])], [true, ['visit=req-2']])
  })

  t.test(`cors, ${order}: replays and refusals carry this request's origin`, async t => {
    const { send } = await beside(t, cors, { origin: true })
    const from = origin => ({ headers: { origin } })
    await send(from('https://a.example'))
    t.match(await send(from('https://b.example')), { replayed: true, headers: { 'access-control-allow-origin': 'https://b.example' } })
    t.match(await send({ ...from('https://c.example'), key: null }), { status: 400, headers: { 'access-control-allow-origin': 'https://c.example' } })
    t.equal((await send({ method: 'OPTIONS', key: null, body: null, headers: { origin: 'https://a.example', 'access-control-request-method': 'POST' } })).status, 204)
  })

  const EXPOSED = [
    [{}, 'Idempotent-Replayed, Retry-After'],
    [{ exposedHeaders: ['Location', 'retry-after'] }, 'Location, retry-after, Idempotent-Replayed'],
    [{ exposedHeaders: '*', credentials: true }, '*, Idempotent-Replayed, Retry-After'],
    [{ origin: ['https://other.example'] }, undefined]
  ] as const
  for (const [options, expected] of EXPOSED) {
    t.test(`cors, ${order}, with ${JSON.stringify(options)}: a page that may read the answer may read our headers`, async t => {
      const { send } = await beside(t, cors, { origin: true, ...options })
      const headers = { origin: 'https://a.example' }
      const answers = [await send({ headers }), await send({ headers }), await send({ headers, body: {} }), await send({ headers, key: null })]
      t.strictSame(
        answers.map(answer => [answer.status, answer.headers['access-control-expose-headers']]),
        [201, 201, 422, 400].map(status => [status, expected]))
    })
  }

  t.test(`cors, ${order}: a renamed marker is exposed beside the handler's own list, and only where the origin is allowed`, async t => {
    const { send } = await beside(t, cors, { origin: ['https://a.example'] }, {
      plugin: { replayHeader: 'X-Again' },
      handler: async (_, reply) => reply.header('access-control-expose-headers', ['X-A', 'X-B']).send({})
    })
    const exposedTo = async origin => (await send({ headers: { origin } })).headers['access-control-expose-headers']
    t.equal(await exposedTo('https://a.example'), 'X-A, X-B, X-Again, Retry-After')
    t.equal(await exposedTo('https://b.example'), 'X-A, X-B')
    t.equal(await exposedTo('https://a.example'), 'X-A, X-B, X-Again, Retry-After')
  })

  t.test(`an onSend hook that allows the origin, ${order}: our headers are exposed`, async t => {
    const allow = async (_, reply) => { reply.header('access-control-allow-origin', '*') }
    const { send } = await serve(t, { [order]: app => app.addHook('onSend', allow) })
    t.equal((await send()).headers['access-control-expose-headers'], 'Idempotent-Replayed, Retry-After')
  })

  t.test(`etag, ${order}: a 304 is not what is stored`, async t => {
    const { send } = await beside(t, etag, {}, { handler: async () => ({ paid: true }) })
    const tag = (await send({ key: 'other' })).headers.etag!
    t.match(await send({ headers: { 'if-none-match': tag } }), { status: 304, replayed: false })
    t.match(await send(), { status: 200, text: '{"paid":true}', replayed: true, headers: { etag: tag } })
  })

  t.test(`helmet, ${order}: a replay has a fresh nonce, and lacks what the handler removed`, async t => {
    const { send } = await beside(t, helmet, { enableCSPNonces: true }, { handler: async (_, reply) => reply.removeHeader('x-frame-options').send({}) })
    const [first, retry] = [await send(), await send()]
    t.match(retry, { replayed: true, headers: { 'content-security-policy': /nonce-/, 'x-content-type-options': 'nosniff' } })
    t.not(retry.headers['content-security-policy'], first.headers['content-security-policy'])
    t.equal(retry.headers['x-frame-options'], undefined)
  })

  for (const hook of ['onRequest', 'preHandler']) {
    t.test(`rate-limit at ${hook}, ${order}: replays are counted, and a 429 is not stored`, async t => {
      const { send, runs } = await beside(t, rateLimit, { max: 2, timeWindow: 600_000, hook, keyGenerator: request => request.headers['x-forwarded-for'] ?? 'a' })
      const answers = [await send(), await send(), await send(), await send({ headers: { 'x-forwarded-for': 'b' } })]
      t.strictSame(answers.map(({ status, headers }) => [status, headers['x-ratelimit-remaining']]), [[201, '1'], [201, '0'], [429, '0'], [201, '1']])
      t.equal(runs(), 1)
    })
  }

  t.test(`jwt, ${order}: a refreshed token replays, and a forged one does not`, async t => {
    const { app, send } = await beside(t, jwt, { secret: 'for this test' }, {
      plugin: { scope: request => request.user.sub },
      route: { preHandler: request => request.jwtVerify() }
    })
    const bearer = (claims, suffix = '') => ({ headers: { authorization: `Bearer ${app.jwt.sign(claims)}${suffix}` } })
    const first = await send(bearer({ sub: 'a' }))
    assertReplay(t, await send(bearer({ sub: 'a', refreshed: true })), first)
    t.equal((await send(bearer({ sub: 'a' }, 'x'))).status, 401)
    t.match(await send(bearer({ sub: 'b' })), { text: '{"run":2}', replayed: false })
  })

  t.test(`formbody, ${order}`, async t => {
    const { send } = await beside(t, formbody)
    const form = body => ({ body, headers: { 'content-type': 'application/x-www-form-urlencoded' } })
    const first = await send(form('amount=10&to=ACME'))
    assertReplay(t, await send(form('to=ACME&amount=10')), first)
    assertProblem(t, await send(form('to=ACME&amount=11')), 422, 'idempotency_key_reused')
  })
}
