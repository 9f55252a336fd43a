import fc from 'fast-check'
import t from 'tap'
import { checkKey, parseKeyHeader, type ParsedKey } from '../../lib/core/key.js'
import { holds } from './property.js'

const keyOf = (parsed: ParsedKey) => parsed.kind === 'key' ? parsed.key : null
const quote = (key: string) => `"${key.replace(/["\\]/g, '\\$&')}"`

t.test('headers that hold a key', async t => {
  const headers: Array<[string | string[], string]> = [
    ['abc', 'abc'],
    [' \t"abc" ', 'abc'],
    [['abc'], 'abc'],
    ['Order 17/a=b;c', 'Order 17/a=b;c'],
    ['" a, b "', ' a, b '],
    ['"a\\"b\\\\c"', 'a"b\\c'],
    ['"abc";v=1; note="x;y";flag', 'abc'],
    ['k'.repeat(255), 'k'.repeat(255)],
    [quote('"'.repeat(255)), '"'.repeat(255)]
  ]
  for (const [header, key] of headers) t.strictSame(parseKeyHeader(header), { kind: 'key', key })
})

t.test('headers that do not', async t => {
  t.equal(parseKeyHeader(undefined).kind, 'absent')
  for (const header of ['', ' ', '""', '" "']) t.equal(parseKeyHeader(header).kind, 'blank')
  const causes: Array<[RegExp, Array<string | string[]>]> = [
    [/256 characters/, ['k'.repeat(256), quote('k'.repeat(256))]],
    [/sent twice/, ['a, b', '"a", "a"', ['a', 'a'], ['a', '']]],
    [/printable ASCII/, ['"a', 'a"', '"a"b', "'a'", '"a\\n"', '"a\\"', 'é', '"é"', 'a\tb', 'a\0', 'a\x7f', '"a";V=1']]
  ]
  for (const [cause, headers] of causes) {
    for (const header of headers) t.match(parseKeyHeader(header), { kind: 'invalid', cause }, JSON.stringify(header).slice(0, 20))
  }
})

t.test('keys from the app', async t => {
  for (const key of ['"a", é😀', ' a ', 0, -1, 2n ** 64n]) t.equal(keyOf(checkKey(key)), String(key))
  for (const key of [undefined, null]) t.equal(checkKey(key).kind, 'absent')
  for (const key of ['', ' \n']) t.equal(checkKey(key).kind, 'blank')
  for (const key of [1.5, 2 ** 53, NaN, true, {}, ['a'], 'a\n', 'a\0', '\ud800', 'k'.repeat(256)]) t.equal(checkKey(key).kind, 'invalid')
})

t.test('properties', async t => {
  const printable = fc.string({ minLength: 1, maxLength: 255 }).filter(text => text.trim() !== '')
  const header = fc.oneof(printable, printable.map(quote))
  holds(t, 'any printable text can be quoted', fc.property(printable, key => keyOf(parseKeyHeader(quote(key))) === key))
  holds(t, 'a key is the same however it came', fc.property(header, text => {
    const key = keyOf(parseKeyHeader(text))
    return key === null || (keyOf(parseKeyHeader(quote(key))) === key && keyOf(checkKey(key)) === key)
  }))
  holds(t, 'two good headers are never a key', fc.property(header, header, (a, b) => {
    fc.pre(parseKeyHeader(a).kind === 'key' && parseKeyHeader(b).kind === 'key')
    return parseKeyHeader(`${a}, ${b}`).kind === 'invalid'
  }))
})
