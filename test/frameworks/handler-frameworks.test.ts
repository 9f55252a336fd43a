// What happens when a NestJS or tRPC app registers the plugin and does not opt its routes out.
import Fastify from 'fastify'
import t from 'tap'
import { idempotencyPlugin } from '../../lib/index.js'

const REFUSED = { code: 'FST_IDEMPOTENCY_INVALID_OPTION', message: /POST.* cannot be protected, because a replay would skip/ }

/** A Nest app with one POST route, whose guard wants a signature. */
async function nestApp (t, { path = 'orders', config = undefined, instance = undefined } = {}) {
  const { Controller, Module, Post, UseGuards } = await import('@nestjs/common')
  const { NestFactory } = await import('@nestjs/core')
  const { FastifyAdapter, RouteConfig } = await import('@nestjs/platform-fastify')

  let runs = 0
  class Orders {
    create () { return { order: ++runs } }
  }
  const create = Object.getOwnPropertyDescriptor(Orders.prototype, 'create')
  Post(path)(Orders.prototype, 'create', create)
  if (config !== undefined) RouteConfig({ idempotency: config })(Orders.prototype, 'create', create)
  UseGuards({ canActivate: context => 'x-signature' in context.switchToHttp().getRequest().headers })(Orders)
  Controller()(Orders)
  class AppModule {}
  Module({ controllers: [Orders] })(AppModule)

  const app: any = await NestFactory.create(AppModule, new FastifyAdapter(instance), { logger: false })
  t.teardown(() => app.close())
  return app
}

async function post (url: string, headers: object = { 'x-signature': 's' }) {
  const response = await fetch(url, {
    method: 'POST', headers: { 'idempotency-key': 'k', 'content-type': 'application/json', ...headers }, body: '{}'
  })
  return [response.status, await response.json()]
}

t.test('a protected Nest route stops start-up', async t => {
  const cases = {
    'by default': [{}, {}],
    'with a scope': [{}, { scope: request => request.headers['x-user'] }],
    'with a parameter': [{ path: 'accounts/:id/orders' }, {}],
    'with options of its own': [{ config: { waitMs: 1000 } }, { methods: [] }],
    "on the user's own Fastify instance": [{ instance: Fastify() }, {}]
  }
  for (const [name, [nest, options]] of Object.entries(cases)) {
    const app = await nestApp(t, nest)
    await app.register(idempotencyPlugin, { store: 'memory', ...options })
    await t.rejects(app.listen(0, '127.0.0.1'), REFUSED, name)
  }

  const app = await nestApp(t)
  await app.init()
  await app.register(idempotencyPlugin, { store: 'memory' })
  await t.rejects(app.listen(0, '127.0.0.1'), REFUSED, 'when the plugin is registered after the routes')
})

t.test('a Nest route that opts out is left to its guard, and a plain Fastify plugin beside it is protected', async t => {
  const app = await nestApp(t, { config: false })
  await app.register(idempotencyPlugin, { store: 'memory' })
  let runs = 0
  await app.register(async scope => scope.post('/plain', async () => ++runs))
  await app.listen(0, '127.0.0.1')
  const origin = await app.getUrl()
  t.same(await post(`${origin}/orders`), [201, { order: 1 }])
  t.equal((await post(`${origin}/orders`, {}))[0], 403)
  for (let i = 0; i < 2; i++) t.same(await post(`${origin}/plain`), [200, 1])
})

t.test('authenticatedBeforeHandler protects a Nest route, and its hooks guard the replay', async t => {
  const option = { authenticatedBeforeHandler: true }
  for (const [config, options] of [[option, {}], [undefined, option]]) {
    const app = await nestApp(t, { config })
    await app.register(idempotencyPlugin, { store: 'memory', ...options })
    app.getHttpAdapter().getInstance().addHook('onRequest', async ({ headers }, reply) => {
      if (!('x-signature' in headers)) return reply.code(401).send({})
    })
    await app.listen(0, '127.0.0.1')
    const url = `${await app.getUrl()}/orders`
    for (let i = 0; i < 2; i++) t.same(await post(url), [201, { order: 1 }])
    t.same(await post(url, {}), [401, {}])
  }
})

async function trpcApp (t, options: object) {
  const { initTRPC, TRPCError } = await import('@trpc/server')
  const { fastifyTRPCPlugin } = await import('@trpc/server/adapters/fastify')
  const app = Fastify()
  t.teardown(() => app.close())

  let runs = 0
  const trpc = initTRPC.context<{ headers: any }>().create()
  const order = trpc.procedure.mutation(async ({ ctx: { headers } }) => {
    if (!('x-signature' in headers)) throw new TRPCError({ code: 'UNAUTHORIZED' })
    return (await app.idempotency.run({ name: 'order', key: headers['idempotency-key'], scope: 'ann' }, () => ++runs)).value
  })
  app.register(idempotencyPlugin, { store: 'memory', ...options })
  app.register(fastifyTRPCPlugin, { trpcOptions: { router: trpc.router({ order }), createContext: ({ req }) => req } })
  return app
}

t.test('a protected tRPC route stops start-up, and run works in a procedure', async t => {
  await t.rejects((await trpcApp(t, {})).ready(), REFUSED)

  const origin = await (await trpcApp(t, { methods: [] })).listen({ host: '127.0.0.1', port: 0 })
  for (let i = 0; i < 2; i++) t.same(await post(`${origin}/order`), [200, { result: { data: 1 } }])
  t.equal((await post(`${origin}/order`, {}))[0], 401)
})
