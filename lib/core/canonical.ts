import { hash } from 'node:crypto'
import { ByteWriter } from './byte-writer.js'

export const MAX_DEPTH = 256

export class NotCanonical extends Error {
  /** True when the client can mend it; false when the route needs a `fingerprint` of its own. */
  readonly clientsFault: boolean

  constructor (message: string, clientsFault: boolean) {
    super(message)
    this.clientsFault = clientsFault
  }
}

/**
 * RFC 8785 for JSON values. What else a parser or validator may produce is written in forms that no
 * JSON value has, so different values never share a text. What cannot be read whole is refused.
 */
export function writeCanonical (out: ByteWriter, value: unknown, ancestors: object[] = []): void {
  switch (typeof value) {
    case 'string':
      return out.quoted(value)
    case 'number':
      if (!Number.isFinite(value)) throw new NotCanonical('a number that is out of range', true)
      return out.text(`${value}`)
    case 'boolean':
    case 'undefined':
      return out.text(`${value}`)
    case 'bigint':
      return out.text(`${value}n`)
    case 'object':
      return value === null ? out.text('null') : writeNested(out, value, ancestors)
    default:
      throw new NotCanonical(`a ${typeof value}`, false)
  }
}

export function canonicalText (value: unknown, ancestors: object[] = []): string {
  const out = new ByteWriter(64)
  writeCanonical(out, value, ancestors)
  return Buffer.from(out.take()).toString()
}

const SHORT_LIST = 16
const [OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT, COMMA, COLON] = [0x5b, 0x5d, 0x7b, 0x7d, 0x2c, 0x3a]

function writeNested (out: ByteWriter, value: object, ancestors: object[]): void {
  if (ancestors.length === MAX_DEPTH) {
    if (new Set(ancestors).size < MAX_DEPTH) throw new NotCanonical('a circular reference', false)
    throw new NotCanonical(`more than ${MAX_DEPTH} levels of nesting`, true)
  }
  ancestors.push(value)
  if (Array.isArray(value)) writeArray(out, value, ancestors)
  else if (isPlain(value)) writeMembers(out, value, ancestors)
  else writeInstance(out, value, ancestors)
  ancestors.pop()
}

// Form and query parsers give their objects an empty prototype of their own.
export function isPlain (value: object): value is Record<string, unknown> {
  const prototype: unknown = Object.getPrototypeOf(value)
  return prototype === Object.prototype || prototype === null || Object.getPrototypeOf(prototype) === null
}

function writeArray (out: ByteWriter, items: unknown[], ancestors: object[]): void {
  out.byte(OPEN_ARRAY)
  for (let i = 0; i < items.length; i++) {
    if (i > 0) out.byte(COMMA)
    writeCanonical(out, items[i], ancestors)
  }
  out.byte(CLOSE_ARRAY)
}

function writeMembers (out: ByteWriter, members: Record<string, unknown>, ancestors: object[]): void {
  let written = 0
  out.byte(OPEN_OBJECT)
  for (const name of sortedNames(members)) {
    const member = members[name]
    if (member === undefined) continue
    if (written++ > 0) out.byte(COMMA)
    out.quoted(name)
    out.byte(COLON)
    writeCanonical(out, member, ancestors)
  }
  out.byte(CLOSE_OBJECT)
}

/**
 * Sorts in place, and is stable. `Array.prototype.sort` allocates a work area, which is most of its cost for a short
 * list.
 */
export function sortBy<Item> (items: Item[], keyOf: (item: Item) => string): Item[] {
  if (items.length > SHORT_LIST) return items.sort((a, b) => keyOf(a) < keyOf(b) ? -1 : keyOf(a) > keyOf(b) ? 1 : 0)
  for (let i = 1; i < items.length; i++) {
    const item = items[i]!
    let at = i
    for (; at > 0 && keyOf(items[at - 1]!) > keyOf(item); at--) items[at] = items[at - 1]!
    items[at] = item
  }
  return items
}

function sortedNames (members: object): string[] {
  const names = Object.keys(members)
  // With no comparison function, the built-in sort is much faster on a long list.
  return names.length > SHORT_LIST ? names.sort() : sortBy(names, itself)
}

function itself (name: string): string {
  return name
}

function writeInstance (out: ByteWriter, value: object, ancestors: object[]): void {
  if (ArrayBuffer.isView(value)) {
    return out.text(bytesText(new Uint8Array(value.buffer, value.byteOffset, value.byteLength)))
  }
  if (value instanceof ArrayBuffer) return out.text(bytesText(new Uint8Array(value)))
  if (value instanceof Map) return out.text(`map${unorderedText(value, ancestors)}`)
  if (value instanceof Set) return out.text(`set${unorderedText(value, ancestors)}`)
  if (value instanceof URLSearchParams) {
    const sorted = new URLSearchParams(value)
    sorted.sort()
    out.text('form')
    return writeArray(out, [...sorted], ancestors)
  }
  if ('toJSON' in value && typeof value.toJSON === 'function') return writeCanonical(out, value.toJSON(), ancestors)
  // Its own members may not be all of it: a stream's data and private fields would hash as nothing.
  throw new NotCanonical(`an instance of ${value.constructor?.name ?? 'a class'}`, false)
}

function bytesText (bytes: Uint8Array): string {
  return `bytes(${hash('sha256', bytes, 'base64url')})`
}

function unorderedText (items: Iterable<unknown>, ancestors: object[]): string {
  return `[${Array.from(items, item => canonicalText(item, ancestors)).sort().join(',')}]`
}
