// When two requests are the same one: their callers and their fingerprints.
import { randomUUID } from 'node:crypto'
import formbody from '@fastify/formbody'
import multipart from '@fastify/multipart'
import t from 'tap'
import { assertProblem, assertReplay, httpError, type Sending, serve, slowStore } from './harness.js'

type Pair = [name: string, first: Sending, second: Sending]

async function assertPairs (t, send, { same = [], different = [] }: { same?: Pair[], different?: Pair[] }) {
  for (const [pairs, expected] of [[same, [201, 201, true]], [different, [201, 422, false]]] as const) {
    for (const [name, a, b] of pairs) {
      const key = randomUUID()
      const [first, second] = [await send({ key, ...a }), await send({ key, ...b })]
      t.strictSame([first.status, second.status, second.replayed], expected, `${expected[2] ? 'same' : 'different'}: ${name}`)
    }
  }
}

const typed = (type: string) => (body: string | Buffer): Sending => ({ body, headers: { 'content-type': type } })
const json = typed('application/json')
const as = (headers: Record<string, string>): Sending => ({ headers })

t.test('JSON, query and path', async t => {
  const schema = { body: { type: 'object', properties: { currency: { type: 'string', default: 'USD' } } }, querystring: { type: 'object', properties: { n: { type: 'number' } } } }
  const { send } = await serve(t, { route: { url: '/:name?', schema } })
  await assertPairs(t, send, {
    same: [
      ['member order and spacing', json('{"a":1,"b":{"10":1,"9":2}}'), json(' {\r\n"b": {"9":2, "10":1},\t"a":1 }\n')],
      ['spelling of numbers', json('{"a":49.90,"b":100,"c":0}'), json('{"a":49.9,"b":1e2,"c":-0}')],
      ['escapes', json('{"a":"é/"}'), json('{"\\u0061":"\\u00e9\\/"}')],
      ['a default spelled out', json('{}'), json('{"currency":"USD"}')],
      ['a charset and a BOM', json('{"a":1}'), typed('Application/JSON; charset=UTF-8')('\ufeff{"a":1}')],
      ['query order and spelling', { path: '/?a=x+y&n=1.0' }, { path: '/?n=1&a=x%20y' }],
      ['an empty query', { path: '/' }, { path: '/?' }],
      ['path escapes', { path: '/%7ea%c3%a9' }, { path: '/~a%C3%A9' }],
      ['other headers', as({ 'user-agent': 'a' }), as({ 'user-agent': 'b' })]
    ],
    different: [
      ['a nested value', json('{"a":[{"b":1}]}'), json('{"a":[{"b":2}]}')],
      ['a type', json('{"a":1}'), json('{"a":"1"}')],
      ['item order', json('{"a":[1,2]}'), json('{"a":[2,1]}')],
      ['null and absent', json('{"a":null}'), json('{}')],
      ['lone surrogates', json('{"a":"\\ud800"}'), json('{"a":"\\ud801"}')],
      ['a query value', { path: '/?a=1' }, { path: '/?a=2' }],
      ['order of a repeated parameter', { path: '/?a=1&a=2' }, { path: '/?a=2&a=1' }],
      ['a parameter named __proto__', { path: '/?__proto__=1' }, { path: '/?__proto__=2' }],
      ['letter case of the path', { path: '/a' }, { path: '/A' }]
    ]
  })
})

t.test('form, text, binary and absent bodies', async t => {
  const [form, text, binary] = ['application/x-www-form-urlencoded', 'text/plain', 'application/octet-stream'].map(typed)
  const { send } = await serve(t, {
    before: app => app.register(formbody).addContentTypeParser('application/octet-stream', { parseAs: 'buffer' }, async (_, body) => body)
  })
  const large = (last: number) => binary(Buffer.concat([Buffer.alloc(500_000), Buffer.of(last)]))
  await assertPairs(t, send, {
    same: [
      ['form', form('a=1&b=x+y'), form('b=x%20y&a=1')],
      ['text', text('a'), text('a')],
      ['binary', large(1), large(1)],
      ['JSON null', json('null'), json('null')],
      ['no body', { body: null }, { body: null }]
    ],
    different: [
      ['form', form('a=1'), form('a=2')],
      ['text', text('a'), text('a ')],
      ['the last byte', large(254), large(255)],
      ['text and JSON', text('{}'), json('{}')],
      ['no body and null', { body: null }, json('null')]
    ]
  })
})

t.test('what the handler does to the body changes nothing', async t => {
  const { send } = await serve(t, { handler: async request => Object.assign(request.body, { amount: 0 }) })
  const first = await send()
  assertReplay(t, await send(), first)
  t.equal((await send({ body: { amount: 0 } })).status, 422)
})

t.test('the body is the one that validation left', async t => {
  const body = { type: 'object', additionalProperties: false, properties: { amount: { type: 'number' } } }
  const { send } = await serve(t, { route: { schema: { body } } })
  await assertPairs(t, send, { same: [['coerced and removed members', json('{"amount":1}'), json('{"amount":true,"curency":"EUR"}')]] })
})

t.test('a body past the limits is refused, and leaves the key unused', async t => {
  const { send } = await serve(t)
  const nested = depth => '['.repeat(depth) + ']'.repeat(depth)
  for (const body of ['{"amount":1e400}', nested(257), nested(100_000)]) assertProblem(t, await send({ body }), 400, 'idempotency_request_invalid')
  t.equal((await send({ body: nested(256) })).status, 201)
})

function upload (content: string, boundary = 'one') {
  const part = (disposition, value) => `--${boundary}\r\nContent-Disposition: form-data; ${disposition}\r\n\r\n${value}\r\n`
  return typed(`multipart/form-data; boundary=${boundary}`)(`${part('name="to"', 'ACME')}${part('name="file"; filename="a"', content)}--${boundary}--\r\n`)
}

for (const order of ['before', 'after']) {
  t.test(`buffered uploads, with @fastify/multipart ${order} the plugin`, async t => {
    const { send } = await serve(t, { [order]: app => app.register(multipart, { attachFieldsToBody: 'keyValues' }) })
    const padding = 'x'.repeat(200_000)
    await assertPairs(t, send, {
      same: [['another boundary', upload('a'), upload('a', 'two')]],
      different: [['the last byte of a file', upload(`${padding}a`), upload(`${padding}b`)]]
    })
  })

  t.test(`a body that cannot be read is never taken for empty (parser ${order} the plugin)`, async t => {
    const parsers = {
      'streamed multipart': app => app.register(multipart),
      'circular multipart': app => app.register(multipart, { attachFieldsToBody: true }),
      'a stream': app => app.addContentTypeParser('*', async (_, stream) => stream),
      'left unread': app => app.addContentTypeParser('*', async () => {}),
      'left unread, as null': app => app.addContentTypeParser('*', async () => null)
    }
    for (const [name, parser] of Object.entries(parsers)) {
      const { send, runs } = await serve(t, { [order]: parser })
      const answer = await send(upload('a'))
      assertProblem(t, answer, 500, 'idempotency_fingerprint_required', name)
      t.match([answer.json.detail, runs()], [/"fingerprint"/, 0])
    }
  })
}

t.test('fingerprint stands in for the body, and only for the body', async t => {
  const { send } = await serve(t, { plugin: { fingerprint: async request => request.body.amount } })
  await assertPairs(t, send, {
    same: [['a member left out', { body: { amount: 1, at: 1 } }, { body: { amount: 1, at: 2 } }]],
    different: [['its value', { body: { amount: 1 } }, { body: { amount: 2 } }], ['the query', {}, { path: '/?a' }]]
  })
  assertProblem(t, await send({ body: {} }), 500, 'idempotency_fingerprint_required', 'one that gives nothing is refused')
})

t.test('a part of the URL that rewriteUrl removes still counts', async t => {
  const { send } = await serve(t, { server: { rewriteUrl: () => '/' } })
  await assertPairs(t, send, { different: [['tenant', { path: '/acme' }, { path: '/globex' }]] })
})

const OTHER_CALLERS: Pair[] = [
  ['token', as({ authorization: 'Bearer a' }), as({ authorization: 'Bearer A' })],
  ['bare secret', as({ authorization: 'a' }), as({ authorization: 'A' })],
  ['cookie', as({ cookie: 'theme=dark; session=a' }), as({ cookie: 'theme=dark; session=b' })],
  ['order of cookies with one name', as({ cookie: 's=a; s=b' }), as({ cookie: 's=b; s=a' })],
  ['API key', as({ 'x-api-key': 'a' }), as({ 'x-api-key': 'b' })],
  ['header that holds it', as({ 'x-api-key': 'a' }), as({ authorization: 'a' })],
  ['anonymous second', as({ authorization: 'Bearer a' }), {}],
  ['anonymous first', {}, as({ authorization: 'Bearer a' })]
]

t.test('without scope, a record is bound to its credentials', async t => {
  const { send } = await serve(t)
  await assertPairs(t, send, {
    same: [
      ['letter case of name and scheme', as({ authorization: 'Bearer a' }), as({ AUTHORIZATION: 'bearer  a' })],
      ['cookie order', as({ cookie: 'a=1; b=2' }), as({ cookie: 'b=2;a=1' })]
    ],
    different: OTHER_CALLERS
  })
  await send()
  t.match((await send(as({ cookie: 'a=1' }))).json.detail, /other credentials/)
  t.notMatch((await send({ body: {} })).json.detail, /credentials/)
})

t.test('hooks that change credentials do not make callers look alike', async t => {
  const NAMES = ['authorization', 'cookie', 'x-api-key']
  const hooks = [
    async ({ headers }) => { for (const name of NAMES) delete headers[name] },
    async ({ headers }) => { for (const name of NAMES) headers[name] = '[masked]' }
  ]
  for (const onRequest of hooks) await assertPairs(t, (await serve(t, { route: { onRequest } })).send, { different: OTHER_CALLERS })

  const { send } = await serve(t, { route: { onRequest: async ({ headers }) => { headers.authorization = headers['x-user'] } } })
  const user = name => as({ authorization: 'gateway', 'x-user': name })
  await assertPairs(t, send, { same: [['one user', user('a'), user('a')]], different: [['two users', user('a'), user('b')]] })
})

t.test('with scope, each caller has keys of its own, whatever its token', async t => {
  const { send } = await serve(t, {
    plugin: { scope: async request => request.account },
    route: { preHandler: async request => { request.account = request.headers.authorization.split('.')[0] } },
    handler: async request => ({ account: request.account, id: request.idempotency.operationId })
  })
  const [a, b] = [await send(as({ authorization: 'a.1' })), await send(as({ authorization: 'b.1' }))]
  t.strictSame([a.json.account, b.json.account, a.json.id === b.json.id], ['a', 'b', false])
  assertReplay(t, await send(as({ authorization: 'a.2' })), a)
  assertReplay(t, await send(as({ authorization: 'b.2' })), b)
})

t.test('a scope that throws or names nobody fails the request', async t => {
  const scopes: Array<[() => unknown, number]> = [
    ...[undefined, null, '', ' ', NaN, {}, true].map((value): [() => unknown, number] => [() => value, 500]),
    ...[undefined, 'text', Object.create(null)].map((reason): [() => unknown, number] => [() => Promise.reject(reason), 500]),
    [() => { throw httpError(403) }, 403]
  ]
  let current
  const { send, runs } = await serve(t, { plugin: { scope: () => current() } })
  for (const [scope, status] of scopes) {
    current = scope
    t.equal((await send()).status, status)
  }
  t.equal(runs(), 0)
})

t.test('neither the store nor the log is given a credential or a request body', async t => {
  for (const scope of [undefined, request => request.headers.authorization]) {
    const written: string[] = []
    const store = Object.fromEntries(Object.entries(slowStore()).map(([name, call]) => [name, argument => written.push(JSON.stringify(argument)) && call(argument)]))
    const { send } = await serve(t, { server: { logger: { level: 'trace', stream: { write: line => written.push(line) } } }, plugin: { store, scope } })
    const headers = { authorization: 'Bearer SECRET', cookie: 'session=SECRET', 'x-api-key': 'SECRET' }
    for (const card of ['SECRET', 'SECRET', 'SECRET 2']) await send({ headers, body: { card } })
    t.match(written.join(), /"answer".*"outcome":"mismatch"/s)
    t.notMatch(written.join(), /SECRET/)
  }
})

t.test('operationId is the same on any instance, with no record, and only for the same request', async t => {
  const idOf = async (sending: Sending) => (await (await serve(t, { handler: request => request.idempotency.operationId })).send({ key: 'a', ...sending })).text
  t.equal(await idOf({}), await idOf(json('{ "amount": 10.0 }')))
  t.equal(new Set(await Promise.all([{}, { key: 'b' }, { body: {} }, as({ authorization: 'a' })].map(idOf))).size, 4)
})
