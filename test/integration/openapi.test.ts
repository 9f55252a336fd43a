import swagger from '@fastify/swagger'
import swaggerUi from '@fastify/swagger-ui'
import Fastify from 'fastify'
import t from 'tap'
import { parse } from 'yaml'
import { idempotencyPlugin } from '../../lib/index.js'

const PROBLEM = 'application/problem+json'
const REFUSALS = ['400', '409', '410', '422', '500', '503']
const handler = async () => ({ id: 'a', secret: 'b' })
const keyOf = operation => operation.parameters?.filter(({ name }) => /^idempotency-key$/i.test(name)) ?? []

async function appWith (t, swaggerOptions, routes, options = {}) {
  const app = Fastify()
  t.teardown(() => app.close())
  await app.register(swagger, swaggerOptions)
  app.register(idempotencyPlugin, { store: 'memory', ...options })
  await routes(app)
  await app.ready()
  return { app, document: app.swagger() as any }
}

for (const [version, options] of Object.entries({ 'OpenAPI 3.0': { openapi: {} }, 'OpenAPI 3.1': { openapi: { openapi: '3.1.0' } }, 'Swagger 2': {} })) {
  for (const order of ['swagger first', 'swagger last']) {
    for (const awaited of [true, false]) {
      t.test(`${version}, ${order}, ${awaited ? 'awaited' : 'not awaited'}`, async t => {
        const app = Fastify()
        t.teardown(() => app.close())
        const registrations = [() => app.register(swagger, options), () => app.register(idempotencyPlugin, { store: 'memory' })]
        for (const register of order === 'swagger first' ? registrations : registrations.reverse()) {
          const loading = register()
          if (awaited) await loading
        }
        app.register(async scope => {
          scope.post('/', handler)
          scope.route({ method: ['GET', 'PATCH'], url: '/:id', schema: { response: { 201: { type: 'object' } } }, handler })
          scope.post('/off', { config: { idempotency: false } }, handler)
        }, { prefix: '/payments' })
        await app.ready()

        const { paths } = app.swagger() as any
        for (const [operation, success] of [[paths['/payments/'].post, '200'], [paths['/payments/{id}'].patch, '201']]) {
          const type = { type: 'string', maxLength: 255 }
          t.has(keyOf(operation), [{ in: 'header', required: true, ...version === 'Swagger 2' ? type : { schema: type } }])
          t.same(Object.keys(operation.responses), [success, ...REFUSALS])
          t.same(Object.keys(operation.responses[success].headers), ['Idempotent-Replayed'])
          t.same(Object.keys(operation.responses[409].headers), ['Retry-After'])
          const { schema } = version === 'Swagger 2' ? operation.responses[422] : operation.responses[422].content[PROBLEM]
          t.same(schema.properties.error.enum, ['idempotency_key_reused'])
        }
        t.notMatch(JSON.stringify([paths['/payments/{id}'].get, paths['/payments/off']]), /idempoten/i, 'unprotected operations are left alone')
        t.same(parse(app.swagger({ yaml: true })), JSON.parse(JSON.stringify(app.swagger())), 'the YAML says the same')
        t.notMatch(app.swagger({ yaml: true }), /[&*]a\d/, 'and has no aliases')
      })
    }
  }
}

t.test('each route is described by its own options', async t => {
  const { document: { paths } } = await appWith(t, { openapi: {} }, app => {
    app.post('/optional', { config: { idempotency: { required: false, replayHeader: 'X-Replay' } } }, handler)
    app.post('/webhook', { config: { idempotency: { key: () => 'a', onAbandoned: 'rerun' } } }, handler)
    const renamed = { idempotency: { header: 'X-Order-Key' } }
    app.post('/renamed', { config: renamed }, handler)
    app.post('/declared', { config: renamed, schema: { headers: { type: 'object', properties: { 'x-order-key': { type: 'string' } } } } }, handler)
    app.delete('/custom', { config: { idempotency: { errorResponse: () => ({}) } } }, handler)
  })
  t.has(keyOf(paths['/optional'].post), [{ required: false }])
  t.same(Object.keys(paths['/optional'].post.responses[200].headers), ['X-Replay'])
  t.match(paths['/optional'].post.responses[500].description, 'idempotency_outcome_unknown')
  t.same(keyOf(paths['/webhook'].post), [])
  t.notMatch(paths['/webhook'].post.responses[500].description, /outcome_unknown|commit_failed/)
  t.same(paths['/custom'].delete.responses[422].content, { 'application/json': { schema: {} }, [PROBLEM]: { schema: {} } })
  t.has(paths['/renamed'].post.parameters, [{ name: 'X-Order-Key', in: 'header', required: true }])
  t.notMatch(JSON.stringify(paths['/renamed']), 'Idempotency-Key')
  t.same(paths['/declared'].post.parameters.map(({ name, required }) => [name, required]), [['x-order-key', true]])
})

t.test('what a route documents itself is kept', async t => {
  const error = { type: 'object', properties: { message: { type: 'string' } } }
  const schema = {
    headers: { type: 'object', properties: { 'idempotency-key': { type: 'string', format: 'uuid', description: 'Ours.' }, 'x-trace': { type: 'string' } } },
    response: {
      201: { type: 'object', headers: { Location: { type: 'string' } } },
      401: error,
      422: { description: 'No funds.', content: { [PROBLEM]: { schema: error } } },
      '4xx': { description: 'Your fault.', ...error }
    }
  }
  const { document } = await appWith(t, { openapi: {} }, app => { app.post('/payments', { schema }, handler) })
  const operation = document.paths['/payments'].post
  t.same(operation.parameters.map(({ name }) => name), ['x-trace', 'idempotency-key'])
  t.has(keyOf(operation), [{ required: true, description: 'Ours.', schema: { format: 'uuid' } }])
  t.same(Object.keys(operation.responses[201].headers), ['Location', 'Idempotent-Replayed'])
  t.notOk(operation.responses[401].headers, 'a status that is never stored has no marker')
  t.match(operation.responses[422].description, /^No funds\.\n\n.*idempotency_key_reused/)
  t.has(operation.responses[422].content[PROBLEM].schema.anyOf, [error, { properties: { error: { enum: ['idempotency_key_reused'] } } }])
  t.same(Object.keys(operation.responses[400].content), ['application/json', PROBLEM], 'the range that covered 400 still does')
})

t.test('validation, serialization and shared schemas are unchanged', async t => {
  const schema = {
    headers: { type: 'object', properties: { 'x-trace': { type: 'integer' } } },
    response: { 200: { type: 'object', properties: { id: { type: 'string' } } } }
  }
  const before = structuredClone(schema)
  const { app, document } = await appWith(t, { openapi: {} }, app => {
    app.post('/on', { schema }, handler)
    app.post('/off', { schema, config: { idempotency: false } }, handler)
  })
  t.same(JSON.parse(JSON.stringify(schema)), before)
  t.notMatch(JSON.stringify(document.paths['/off']), /idempoten/i)
  t.same((await app.inject({ method: 'POST', url: '/off' })).json(), { id: 'a' })
  t.same((await app.inject({ method: 'POST', url: '/on', headers: { 'idempotency-key': 'a' } })).json(), { id: 'a' })
  t.equal((await app.inject({ method: 'POST', url: '/on', headers: { 'idempotency-key': 'b', 'x-trace': 'x' } })).json().code, 'FST_ERR_VALIDATION')

  const refusal = (await app.inject({ method: 'POST', url: '/on' })).json()
  const documented = document.paths['/on'].post.responses[400].content[PROBLEM].schema
  t.same(Object.keys(refusal), documented.required, 'a real refusal has the documented members')
  t.ok(documented.properties.error.enum.includes(refusal.error))
})

t.test('transforms see the route as it was written, and keep their say', async t => {
  const seen = []
  const transform = ({ schema, url }) => {
    seen.push(schema)
    return { schema: { ...schema, summary: 'Transformed', hide: url === '/hidden' }, url: url.replace('latest', 'v3') }
  }
  const transformObject = ({ openapiObject }) => ({ ...openapiObject, 'x-final': true })
  const { document } = await appWith(t, { openapi: {}, transform, transformObject }, app => {
    app.post('/hidden', handler)
    app.post('/latest/pay', { schema: { operationId: 'pay' } }, handler)
    app.post('/own', { config: { swaggerTransform: ({ url }) => ({ schema: { summary: 'Own' }, url }) } }, handler)
  })
  t.same(JSON.parse(JSON.stringify(seen)), [null, { operationId: 'pay' }])
  const parameters = [{ name: 'Idempotency-Key' }]
  t.same(Object.keys(document.paths), ['/v3/pay', '/own'])
  t.has(document, { 'x-final': true, paths: { '/v3/pay': { post: { summary: 'Transformed', parameters } }, '/own': { post: { summary: 'Own', parameters } } } })
})

t.test('every form of URL is found, under a base path too', async t => {
  const urls = ['/a/:id', '/b/:id(^(\\d+)(x|y)*$)/c', '/c/*', '/d/:lat-:lng', '/e::capture', '/f/:id?', '/g/:file(^\\d+).png']
  const server = { url: 'https://localhost/{version}', variables: { version: { default: 'v1' } } }
  for (const options of [{ openapi: { servers: [server] } }, { openapi: { servers: [{ url: '/v1' }] } }, { swagger: { basePath: '/v1' } }]) {
    const { document } = await appWith(t, options, app => urls.forEach(url => app.post(`/v1${url}`, handler)))
    t.same(Object.values<any>(document.paths).map(({ post }) => keyOf(post).length), urls.map(() => 1))
    t.ok(document.paths['/a/{id}'])
  }
})

t.test('sibling registrations both reach the pages of @fastify/swagger-ui', async t => {
  const app = Fastify()
  t.teardown(() => app.close())
  app.register(swagger, { openapi: {} }).register(swaggerUi, { routePrefix: '/docs' })
  for (const required of [true, false]) {
    app.register(async scope => { scope.register(idempotencyPlugin, { store: 'memory', required }).post(`/${required}`, handler) })
  }
  for (const url of ['/docs/json', '/docs/yaml']) {
    const { paths } = parse((await app.inject(url)).body)
    t.same(['/true', '/false'].map(path => keyOf(paths[path].post).map(({ required }) => required)), [[true], [false]], url)
  }
})
