import { isDeepStrictEqual } from 'node:util'
import fc from 'fast-check'
import t from 'tap'
import { type Answer, decodeAnswer, encodeAnswer, JSON_TYPE, UNKEPT_ANSWER } from '../../lib/core/answer.js'
import { holds } from './property.js'

const withHeaders = (answer: Answer | null) => ({ ...answer, headers: { ...answer?.headers } })

t.test('stored formats', async t => {
  const formats: Array<[Partial<Answer>, string]> = [
    [{ contentType: JSON_TYPE, body: '{"id":1}' }, '201 json\n{"id":1}'],
    [{ contentType: JSON_TYPE, headers: { location: '/1', link: ['a', 'b'], gone: null }, body: '0' }, '201 json {"location":"/1","link":["a","b"],"gone":null}\n0'],
    [{ contentType: JSON_TYPE, headers: { location: '/payments/a b' }, body: '0' }, '201 json /payments/a b\n0'],
    [{ contentType: 'text/csv', body: 'a\nb' }, '201 text {"content-type":"text/csv"}\na\nb'],
    [{ body: '' }, '201 text\n'],
    [{ body: Buffer.from('\ufeffé') }, '201 bytes\n\ufeffé'],
    [{ body: Buffer.of(255, 0) }, '201 base64\n/wA='],
    [{ statusCode: 204 }, '204 empty\n']
  ]
  for (const [parts, stored] of formats) {
    const answer = { statusCode: 201, contentType: undefined, headers: null, body: undefined, ...parts }
    t.equal(encodeAnswer(answer), stored)
    t.strictSame(withHeaders(decodeAnswer(stored)), withHeaders(answer))
  }
  t.strictSame([UNKEPT_ANSWER, decodeAnswer(UNKEPT_ANSWER)], ['000 unkept\n', null])
})

t.test('a damaged answer is a store error that quotes none of it', async t => {
  for (const stored of ['', 'secret', '200 secret\n', '200 json {"secret\n{}']) {
    t.throws(() => decodeAnswer(stored), { name: 'StoreError', message: /^a stored answer is damaged$/ })
  }
})

t.test('any answer survives a store that keeps UTF-8', async t => {
  const text = fc.string({ unit: 'binary' })
  const answers = fc.record({
    statusCode: fc.integer({ min: 100, max: 599 }),
    contentType: fc.constantFrom(undefined, JSON_TYPE, 'application/json', 'text/plain'),
    headers: fc.option(fc.dictionary(fc.constantFrom('location', 'link'), fc.oneof(text, text.map(path => `/${path}`), fc.constantFrom('/\n', null), fc.array(text)))),
    body: fc.oneof(text, text.map(value => Buffer.from(value)), fc.uint8Array().map(bytes => Buffer.from(bytes)), fc.constant(undefined))
  })
  holds(t, 'unchanged', fc.property(answers, answer => isDeepStrictEqual(withHeaders(decodeAnswer(Buffer.from(encodeAnswer(answer)).toString())), withHeaders(answer))))
})
