import fc from 'fast-check'
import t from 'tap'
import { ByteWriter } from '../../lib/core/byte-writer.js'
import { holds } from './property.js'

const REFERENCE = { text: (text: string) => text, quoted: JSON.stringify }
type Write = [method: keyof typeof REFERENCE, text: string]

function agrees (writer: ByteWriter, writes: Write[]) {
  for (const [method, text] of writes) writer[method](text)
  return Buffer.concat(writes.map(([method, text]) => Buffer.from(REFERENCE[method](text)))).equals(writer.take())
}

for (const method of ['text', 'quoted'] as const) {
  t.test(`${method}: every UTF-16 unit, alone and between others, with no room to spare`, async t => {
    const units = Array.from({ length: 0x10000 }, (_, code) => String.fromCharCode(code))
    t.same(units.filter(unit => !agrees(new ByteWriter(0), [[method, unit]]) || !agrees(new ByteWriter(0), [[method, `a${unit}é`]])), [])
  })

  t.test(`${method}: every length around the switch to native calls, in a buffer that is nearly full`, async t => {
    const wrong = []
    for (const character of ['a', 'é', '€', '😀', '\ud800', '"', '\0']) {
      for (let length = 0; length <= 130; length++) {
        for (const text of [character.repeat(length), 'a'.repeat(length) + character]) {
          if (!agrees(new ByteWriter(8), [['text', 'ab'], [method, text], ['text', '!']])) wrong.push(text)
        }
      }
    }
    t.same(wrong, [])
  })
}

t.test('a writer that has outgrown its buffer keeps every byte, and starts afresh', async t => {
  const writer = new ByteWriter(1)
  const bytes = Uint8Array.from({ length: 1000 }, (_, i) => i)
  for (const byte of bytes) writer.byte(byte)
  t.strictSame(writer.take(), bytes)
  t.ok(agrees(writer, [['quoted', '€'.repeat(1_000_000)], ['text', 'x'.repeat(5_000_000)]]))
  t.equal(writer.take().length, 0)
})

const anyText = fc.oneof(fc.string({ maxLength: 200, size: 'max' }), fc.string({ unit: 'binary', maxLength: 120, size: 'max' }))
holds(t, 'any writes, from any capacity', fc.property(
  fc.nat(300),
  fc.array(fc.tuple(fc.constantFrom('text' as const, 'quoted' as const), anyText)),
  (capacity, writes) => agrees(new ByteWriter(capacity), writes)
))
