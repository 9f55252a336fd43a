import { connect } from 'node:net'
import { text } from 'node:stream/consumers'
import fc from 'fast-check'
import t from 'tap'
import { acme } from './client.js'
import { backend, startApp, testOnEachStore } from './harness.js'

const withAmount = (amount: string, currency = 'USD') => `{"amount":${amount},"recipient":"ACME","currency":"${currency}"}`

const badBodies: Array<[body: unknown, detail: RegExp]> = [
  [{ recipient: 'ACME' }, /"amount" is required/],
  [{ amount: 1 }, /"recipient" is required/],
  [{ ...acme, curency: 'EUR' }, /"curency" is not known/],
  ['{"amount":1,"recipient":"ACME","__proto__":{}}', /"__proto__" is not known/],
  ...['0', '-0', '-1', '"49.90"', 'true', 'null', '[12]', '1e11', '1e400', '1e-400', '49.900000000000000001', '0.99999999999999999', '9007199254740993']
    .map((amount): [string, RegExp] => [withAmount(amount), /"amount" must be a JSON number/]),
  [withAmount('1.005'), /"amount" must have at most 2 decimals in USD/],
  [withAmount('1e-7'), /"amount" must have at most 2 decimals/],
  [withAmount('0.30000000000000004'), /"amount" must have at most 2 decimals/],
  [withAmount('1.5', 'jpy'), /"amount" must have no decimals in JPY/],
  [withAmount('1.0005', 'KWD'), /"amount" must have at most 3 decimals in KWD/],
  ...['ZZZ', 'XXX', 'US', 'uſd', '', null, 840].map((currency): [object, RegExp] => [{ ...acme, currency }, /"currency" must be/]),
  ...['', ' \n', 'a\0b', 'a\ud800', '\udc00a', 'x'.repeat(256), 7, null].map((recipient): [object, RegExp] => [{ ...acme, recipient }, /"recipient" must be/]),
  ...['', ' ', 'a\0b', 'a\ud800', '\udc00a', 'x'.repeat(256), '🧾'.repeat(256), 7, null]
    .map((reference): [object, RegExp] => [{ ...acme, reference }, /"reference" must be/]),
  ...['ANG', 'bgn', 'CUC'].map((currency): [object, RegExp] => [{ ...acme, currency }, /"currency" .* has been withdrawn/]),
  ['{"amount":1,"amount":100,"recipient":"ACME"}', /Duplicate key 'amount'/],
  [Buffer.from('{"amount":1,"recipient":"Müller"}', 'latin1'), /not valid UTF-8/],
  [Buffer.from(`\ufeff${JSON.stringify(acme)}`, 'utf16le'), /not valid UTF-8/],
  ['{"amount":49,90,"recipient":"ACME"}', /not valid JSON/],
  ['', /not valid JSON/],
  ['['.repeat(16_000), /nested too deeply|not valid JSON/],
  ['[]', /must be a JSON object/],
  ['null', /must be a JSON object/]
]

testOnEachStore('a bad body is a 400 that names its fault and leaves the key unused', async (t, db) => {
  const api = await startApp(t, db.env)
  for (const [body, detail] of badBodies) {
    const answer = await api.pay('k', body)
    t.match([answer.status, answer.headers.get('content-type'), answer.json], [400, 'application/problem+json', { error: 'invalid_request', detail }], String(detail))
  }
  t.strictSame([await db.records(), await db.count()], [0, 0])
  t.match(await api.pay('k'), { status: 201, replayed: false })
})

testOnEachStore('a body as people send it is the same request as a clean one', async (t, db) => {
  const api = await startApp(t, db.env)
  const recipient = '株式会社 Müller شركة 🧾 \'); DROP TABLE payments; -- $1 \\ <b>'
  const clean = JSON.stringify({ amount: 49.9, recipient })
  const first = await api.pay('k', clean)
  t.equal(first.json.recipient, recipient)
  t.strictSame(await db.sql('SELECT recipient FROM payments'), [{ recipient }])

  const same = { status: 201, replayed: true, text: first.text }
  t.hasStrict(await api.pay('k', `\ufeff${clean}\r\n`), same)
  t.hasStrict(await api.pay('k', clean.replace(/[^ -~]/g, unit => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`)), same)
  for (const amount of ['49.90', '4.99E+1', '49.900000000000000000000']) t.hasStrict(await api.pay('k', clean.replace('49.9', amount)), same)
  for (const currency of ['USD', 'usd', 'Usd']) t.hasStrict(await api.pay('k', { currency, recipient, amount: 49.9 }), same)
  for (const type of ['application/json; charset=utf-8', 'Application/JSON;Charset="UTF-8"', 'application/json; charset=ISO-8859-1']) {
    t.hasStrict(await api.pay('k', clean, { headers: { 'content-type': type } }), same)
  }
})

testOnEachStore('amounts are stored and answered exactly', async (t, db) => {
  const api = await startApp(t, db.env)
  let keys = 0
  const money = fc.constantFrom(['JPY', 0] as const, ['USD', 2] as const, ['KWD', 3] as const, ['CLF', 4] as const).chain(([currency, decimals]) =>
    fc.bigInt(1n, 10n ** BigInt(11 + decimals) - 1n).map(minor => {
      const digits = String(minor).padStart(decimals + 1, '0')
      return [decimals === 0 ? digits : `${digits.slice(0, -decimals)}.${digits.slice(-decimals)}`, currency]
    }))
  await fc.assert(fc.asyncProperty(money, async ([amount, currency]) => {
    const { json } = await api.pay(`k${keys++}`, withAmount(amount!, currency))
    const [row] = await db.sql('SELECT amount = $2 AS exact FROM payments WHERE id = $1', [json.paymentId, amount])
    return row.exact && json.amount === Number(amount) && json.currency === currency
  }), { seed: 4217, numRuns: 150, examples: [[['19.99', 'USD']], [['0.001', 'KWD']], [['99999999999.9999', 'CLF']]] })
  t.equal(await db.count(), 150)
})

t.test('errors raised before a route are problem+json too', async t => {
  const api = await startApp(t, (await backend(t, 'postgres')).env)
  const answers = [
    await api.send('/nowhere'),
    await api.send('/payments', { method: 'DELETE' }),
    await api.send('/payments/%E0%A4%A'),
    await api.send(`/payments/${'a'.repeat(200)}`),
    await api.send('/payments', { method: 'POST', headers: { 'idempotency-key': 'k' } }),
    await api.pay('k', 'amount=1', { headers: { 'content-type': 'application/x-www-form-urlencoded' } }),
    await api.pay('k', { ...acme, recipient: 'x'.repeat(20_000) }),
    await api.send('/payments', { headers: { cookie: 'x'.repeat(20_000) } })
  ]
  t.strictSame(answers.map(answer => `${answer.status} ${answer.json.error}`), [
    '404 not_found', '404 not_found', '400 invalid_request', '404 not_found', '400 invalid_request',
    '415 unsupported_media_type', '413 body_too_large', '431 headers_too_large'
  ])
  for (const { headers, json } of answers) {
    t.match(headers.get('content-type'), 'application/problem+json')
    t.equal(json.error_description, json.detail)
  }

  const socket = connect(Number(new URL(api.url).port), '127.0.0.1')
  socket.write('not HTTP\r\n\r\n')
  t.match(await text(socket), /^HTTP\/1.1 400 .*application\/problem\+json.*"invalid_request"/s)
})
