import { Readable } from 'node:stream'
import { isDeepStrictEqual } from 'node:util'
import fc from 'fast-check'
import t from 'tap'
import { canonicalText, MAX_DEPTH } from '../../lib/core/canonical.js'
import { holds } from './property.js'

const canonicalize = value => canonicalText(value)

t.test('fixed forms', async t => {
  const forms: Array<[unknown, string]> = [
    [{ b: [1, null, true], a: {} }, '{"a":{},"b":[1,null,true]}'],
    [{ 10: 0, 9: 0, '': 0, a: 0, B: 0 }, '{"":0,"10":0,"9":0,"B":0,"a":0}'],
    [{ '\uffff': 0, '😀': 0 }, '{"😀":0,"\uffff":0}'],
    [[49.90, -0, 1e21, 1e20, 1e-7, 5e-324], '[49.9,0,1e+21,100000000000000000000,1e-7,5e-324]'],
    ['"\\/\n\x1f\x7f\u2028é\ud800', '"\\"\\\\/\\n\\u001f\x7f\u2028é\\ud800"'],
    [JSON.parse('{"__proto__":1,"toJSON":2}'), '{"__proto__":1,"toJSON":2}'],
    [Object.assign(Object.create(Object.create(null)), { a: '1' }), '{"a":"1"}'],
    [{ a: undefined, b: [undefined] }, '{"b":[undefined]}'],
    [10n, '10n'],
    [new Date(0), '"1970-01-01T00:00:00.000Z"'],
    [Buffer.from('xabcx').subarray(1, 4), 'bytes(ungWv48Bz-pBQUDeXa4iI7ADYaOWF3qctBD_YfIAFa0)'],
    [new Uint8Array([97, 98, 99]).buffer, 'bytes(ungWv48Bz-pBQUDeXa4iI7ADYaOWF3qctBD_YfIAFa0)'],
    [new Map([['b', 1], ['a', 2]]), 'map[["a",2],["b",1]]'],
    [new Set([2, 1]), 'set[1,2]'],
    [new URLSearchParams('b=2&a=1&b=1'), 'form[["a","1"],["b","2"],["b","1"]]']
  ]
  for (const [value, text] of forms) t.equal(canonicalize(value), text)
})

t.test('refusals say whose fault they are', async t => {
  const nested = (depth: number) => JSON.parse('['.repeat(depth) + ']'.repeat(depth))
  const circular: Record<string, unknown> = { leaf: {} }
  circular.self = circular
  const refusals: Array<[unknown, RegExp, boolean]> = [
    [[Infinity], /out of range/, true],
    [NaN, /out of range/, true],
    [nested(MAX_DEPTH + 1), /256 levels/, true],
    [circular, /circular/, false],
    [{ file: Readable.from([]) }, /Readable/, false],
    [new Blob(['a']), /Blob/, false],
    [[Promise.resolve()], /Promise/, false],
    [() => {}, /function/, false],
    [Symbol('a'), /symbol/, false]
  ]
  for (const [value, message, clientsFault] of refusals) t.throws(() => canonicalize(value), { message, clientsFault })
  t.equal(canonicalize(nested(MAX_DEPTH)).length, 2 * MAX_DEPTH)
})

// RFC 8785 in its plainest form, with none of the library's short cuts.
function reference (value): string {
  if (typeof value !== 'object' || value === null) return JSON.stringify(value)
  if (Array.isArray(value)) return `[${value.map(reference)}]`
  return `{${Object.keys(value).sort().map(name => `${JSON.stringify(name)}:${reference(value[name])}`)}}`
}

t.test('properties', async t => {
  const json = fc.json({ stringUnit: 'binary' }).map(text => JSON.parse(text))
  const anyText = fc.string({ unit: fc.nat(0xffff).map(unit => String.fromCharCode(unit)), maxLength: 3 })
  const members = fc.uniqueArray(fc.tuple(fc.oneof(anyText, fc.nat(30).map(String)), anyText), { selector: ([name]) => name, maxLength: 40, size: 'max' })

  holds(t, 'agrees with the reference', fc.property(fc.oneof(json, members.map(Object.fromEntries)), value => canonicalize(value) === reference(value)))
  holds(t, 'loses nothing', fc.property(json, value => isDeepStrictEqual(JSON.parse(canonicalize(value)), value)))
  holds(t, 'ignores member order', fc.property(members, entries => canonicalize(Object.fromEntries(entries)) === canonicalize(Object.fromEntries(entries.toReversed()))))
  holds(t, 'keeps bytes apart from any text or JSON', fc.property(fc.uint8Array(), bytes => {
    const buffer = Buffer.from(bytes)
    return new Set([buffer, canonicalize(buffer), buffer.toString(), buffer.toJSON(), [...bytes]].map(canonicalize)).size === 5
  }))
})
