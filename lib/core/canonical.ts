import { hash } from 'node:crypto'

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
export function canonicalize (value: unknown): string {
  return write(value, [])
}

// eslint-disable-next-line no-control-regex
const NEEDS_ESCAPE = /["\\\x00-\x1f\ud800-\udfff]/
const SHORT_LIST = 16

function write (value: unknown, ancestors: object[]): string {
  switch (typeof value) {
    case 'string':
      return quote(value)
    case 'number':
      if (!Number.isFinite(value)) throw new NotCanonical('a number that is out of range', true)
      return `${value}`
    case 'boolean':
    case 'undefined':
      return `${value}`
    case 'bigint':
      return `${value}n`
    case 'object':
      return value === null ? 'null' : writeNested(value, ancestors)
    default:
      throw new NotCanonical(`a ${typeof value}`, false)
  }
}

function quote (text: string): string {
  return NEEDS_ESCAPE.test(text) ? JSON.stringify(text) : `"${text}"`
}

function writeNested (value: object, ancestors: object[]): string {
  if (ancestors.length === MAX_DEPTH) {
    if (new Set(ancestors).size < MAX_DEPTH) throw new NotCanonical('a circular reference', false)
    throw new NotCanonical(`more than ${MAX_DEPTH} levels of nesting`, true)
  }
  ancestors.push(value)
  const text = Array.isArray(value)
    ? writeArray(value, ancestors)
    : isPlain(value) ? writeMembers(value, ancestors) : writeInstance(value, ancestors)
  ancestors.pop()
  return text
}

// Form and query parsers give their objects an empty prototype of their own.
function isPlain (value: object): value is Record<string, unknown> {
  const prototype: unknown = Object.getPrototypeOf(value)
  return prototype === Object.prototype || prototype === null || Object.getPrototypeOf(prototype) === null
}

function writeArray (items: unknown[], ancestors: object[]): string {
  let text = '['
  for (let i = 0; i < items.length; i++) {
    if (i > 0) text += ','
    text += write(items[i], ancestors)
  }
  return text + ']'
}

function writeMembers (members: Record<string, unknown>, ancestors: object[]): string {
  let text = ''
  for (const name of sortedNames(members)) {
    const member = members[name]
    if (member !== undefined) text += `${text === '' ? '' : ','}${quote(name)}:${write(member, ancestors)}`
  }
  return `{${text}}`
}

// Array.prototype.sort allocates a work area on each call, which dominates for small objects.
function sortedNames (members: object): string[] {
  const names = Object.keys(members)
  if (names.length > SHORT_LIST) return names.sort()
  for (let i = 1; i < names.length; i++) {
    const name = names[i]!
    let at = i
    for (; at > 0 && names[at - 1]! > name; at--) names[at] = names[at - 1]!
    names[at] = name
  }
  return names
}

function writeInstance (value: object, ancestors: object[]): string {
  if (ArrayBuffer.isView(value)) return writeBytes(new Uint8Array(value.buffer, value.byteOffset, value.byteLength))
  if (value instanceof ArrayBuffer) return writeBytes(new Uint8Array(value))
  if (value instanceof Map) return `map${writeUnordered(value, ancestors)}`
  if (value instanceof Set) return `set${writeUnordered(value, ancestors)}`
  if (value instanceof URLSearchParams) {
    const sorted = new URLSearchParams(value)
    sorted.sort()
    return `form${writeArray([...sorted], ancestors)}`
  }
  if ('toJSON' in value && typeof value.toJSON === 'function') return write(value.toJSON(), ancestors)
  // Its own members may not be all of it: a stream's data and private fields would hash as nothing.
  throw new NotCanonical(`an instance of ${value.constructor?.name ?? 'a class'}`, false)
}

function writeBytes (bytes: Uint8Array): string {
  return `bytes(${hash('sha256', bytes, 'base64url')})`
}

function writeUnordered (items: Iterable<unknown>, ancestors: object[]): string {
  return `[${Array.from(items, item => write(item, ancestors)).sort().join(',')}]`
}
