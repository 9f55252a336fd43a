export const MAX_KEY_LENGTH = 255

export type ParsedKey =
  | { kind: 'key', key: string }
  | { kind: 'absent' }
  | { kind: 'blank' }
  | { kind: 'invalid', cause: string }

const ABSENT: ParsedKey = { kind: 'absent' }
const BLANK: ParsedKey = { kind: 'blank' }

// Printable ASCII without a comma, which is how a repeated header arrives, and without stray quoting.
const BARE = /^(?!')[\x20\x21\x23-\x2b\x2d-\x7e]*$/
// An RFC 8941 string, and any parameters, which mean nothing here.
const STRING = /"(?:[\x20\x21\x23-\x5b\x5d-\x7e]|\\["\\])*"/.source
const QUOTED = new RegExp(`^(${STRING})(?:; *[a-z*][a-z0-9_.*-]*(?:=(?:${STRING}|[\\w!#$%&'*+.^|~:/=?@-]+))?)*$`)
const CONTROL_OR_BROKEN = /[\p{Cc}\p{Cs}]/u

/** Reads an `Idempotency-Key` header, quoted or bare. */
export function parseKeyHeader (header: string | string[] | undefined): ParsedKey {
  if (header === undefined) return ABSENT
  const text = (typeof header === 'string' ? header : header.join(', ')).trim()
  if (BARE.test(text)) return checkLength(text)

  const quoted = QUOTED.exec(text)?.[1]
  if (quoted !== undefined) return checkLength(quoted.slice(1, -1).replace(/\\(.)/g, '$1'))
  return invalid(text.includes(',')
    ? 'it was sent twice, or has a comma outside double quotes'
    : 'it must be printable ASCII, either bare or in balanced double quotes')
}

/** Checks a key that the app supplied, which has no quoting and may be any text. */
export function checkKey (key: unknown): ParsedKey {
  if (key === undefined || key === null) return ABSENT
  // A larger number has lost digits in parsing, so two ids could have become one.
  if (Number.isSafeInteger(key) || typeof key === 'bigint') return checkLength(String(key))
  if (typeof key !== 'string') return invalid('it must be text or an exact whole number')
  if (key.trim() !== '' && CONTROL_OR_BROKEN.test(key)) return invalid('it has a control character or broken Unicode')
  return checkLength(key)
}

function checkLength (key: string): ParsedKey {
  if (key.trim() === '') return BLANK
  if (key.length > MAX_KEY_LENGTH) return invalid(`it has ${key.length} characters and the limit is ${MAX_KEY_LENGTH}`)
  return { kind: 'key', key }
}

function invalid (cause: string): ParsedKey {
  return { kind: 'invalid', cause }
}
