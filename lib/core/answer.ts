import { isUtf8 } from 'node:buffer'
import { validateHeaderName, validateHeaderValue } from 'node:http'
import { CIPHERTEXT_PREFIX, Misuse, UnreadableRecord } from './errors.js'
import type { Logger } from './telemetry.js'

export const JSON_TYPE = 'application/json; charset=utf-8'

/** Null stands for a header that the handler removed. */
export type AnswerHeaders = Record<string, string | number | string[] | null>

export interface Answer {
  statusCode: number
  contentType: string | undefined
  /** Every other header, or null when there is none. */
  headers: AnswerHeaders | null
  /** Text and bytes are kept apart, because the hooks that see a replay may treat them differently. */
  body: string | Buffer | undefined
}

// A stored answer is `<status> <form>[ <headers>]`, a line feed, and the body.
type Form = 'json' | 'text' | 'bytes' | 'base64' | 'empty' | 'unkept'

/** Marks a request as finished without keeping its answer. */
export const UNKEPT_ANSWER = '000 unkept\n'

const STATUS_LENGTH = 3

export function encodeAnswer ({ statusCode, contentType, headers, body }: Answer): string {
  let form: Form
  let text = ''
  if (typeof body === 'string') {
    form = contentType === JSON_TYPE ? 'json' : 'text'
    text = body
  } else if (body === undefined) {
    form = 'empty'
  } else {
    form = isUtf8(body) ? 'bytes' : 'base64'
    text = body.toString(form === 'bytes' ? 'utf8' : 'base64')
  }
  const spelledOut = form === 'json' || contentType === undefined ? headers : { ...headers, 'content-type': contentType }
  return `${statusCode} ${form}${spelledOut === null ? '' : ` ${encodeHeaders(spelledOut)}`}\n${text}`
}

// Headers are stored as JSON. The commonest case, a lone Location with an absolute path, is stored as that path.
function encodeHeaders (headers: AnswerHeaders): string {
  const { location } = headers
  const isLonePath = typeof location === 'string' && location.startsWith('/') && !location.includes('\n') &&
    Object.keys(headers).length === 1
  return isLonePath ? location : JSON.stringify(headers)
}

/** Null for an answer that was not kept. */
export function decodeAnswer (stored: string): Answer | null {
  const headEnd = stored.indexOf('\n')
  const head = stored.slice(STATUS_LENGTH + 1, headEnd)
  const formEnd = head.indexOf(' ')
  const form = (formEnd === -1 ? head : head.slice(0, formEnd)) as Form
  const text = stored.slice(headEnd + 1)
  const statusCode = Number(stored.slice(0, STATUS_LENGTH))
  const answer: Answer = { statusCode, contentType: undefined, headers: null, body: text }

  if (formEnd !== -1 && head[formEnd + 1] === '/') {
    answer.headers = { location: head.slice(formEnd + 1) }
  } else if (formEnd !== -1) {
    const { 'content-type': contentType, ...headers } = parseHeaders(head.slice(formEnd + 1))
    answer.contentType = contentType as string | undefined
    answer.headers = headers
  }
  switch (form) {
    case 'json': answer.contentType = JSON_TYPE; return answer
    case 'text': return answer
    case 'bytes': return { ...answer, body: Buffer.from(text) }
    case 'base64': return { ...answer, body: Buffer.from(text, 'base64') }
    case 'empty': return { ...answer, body: undefined }
    case 'unkept': return null
    default: throw stored.startsWith(CIPHERTEXT_PREFIX) ? UnreadableRecord.withoutKeys() : unreadable()
  }
}

function parseHeaders (json: string): AnswerHeaders {
  try {
    return JSON.parse(json) as AnswerHeaders
  } catch {
    // The parser's own message would quote the record.
    throw unreadable()
  }
}

function unreadable (): UnreadableRecord {
  return new UnreadableRecord('a stored answer is damaged')
}

/** An answer as the app gave it. Its body may be something that cannot be stored, such as a stream. */
export type UncheckedAnswer = Omit<Answer, 'body'> & { body: unknown }

/** Encodes an answer, or only the fact that there was one if its body cannot be kept. */
export function encodeWithinLimit (
  answer: UncheckedAnswer, { policy, log }: { policy: { maxResponseBytes: number }, log: Logger }
): string {
  if (answer.body === undefined || fitsIn(answer.body, policy.maxResponseBytes)) return encodeAnswer(answer as Answer)
  log.warn({}, 'the answer is over maxResponseBytes, or is not text or bytes, so retries will get 410')
  return UNKEPT_ANSWER
}

function fitsIn (body: unknown, maxBytes: number): boolean {
  if (typeof body !== 'string') return Buffer.isBuffer(body) && body.length <= maxBytes
  // UTF-8 takes at most three bytes for a UTF-16 unit, so most bodies need no counting.
  return body.length * 3 <= maxBytes || Buffer.byteLength(body) <= maxBytes
}

export const CONNECTION_HEADERS: ReadonlySet<string> = new Set([
  'connection', 'keep-alive', 'proxy-connection', 'te', 'transfer-encoding', 'upgrade', 'content-length'
])

// These headers describe one connection, moment or session, so they would be wrong on a replay.
const NEVER_STORED = new Set([...CONNECTION_HEADERS, 'set-cookie', 'date', 'trailer'])

export function isStoredHeader (lowerCaseName: string): boolean {
  return !NEVER_STORED.has(lowerCaseName)
}

export interface KnownAnswer {
  statusCode: number
  headers?: Record<string, string | string[]>
  /** Text and bytes are kept as they are; anything else as JSON. */
  body?: unknown
}

/** Checks an answer that an operator or `resume` gave. */
export function answerFrom (known: KnownAnswer): Answer {
  const { statusCode, headers: given = {}, body } = Object(known) as KnownAnswer
  if (!Number.isInteger(statusCode) || statusCode < 200 || statusCode > 599) {
    throw new Misuse('"statusCode" must be a whole number from 200 to 599')
  }
  const headers: AnswerHeaders = {}
  let contentType: string | undefined
  for (const [givenName, value] of Object.entries(given)) {
    const name = givenName.toLowerCase()
    // A header that Node refuses would fail every replay.
    validateHeaderName(name)
    for (const line of [value].flat()) validateHeaderValue(name, line)
    if (name === 'content-type') contentType = String(value)
    else if (isStoredHeader(name)) headers[name] = value
  }

  const withBody = (defaultType: string | undefined, body: string | Buffer | undefined): Answer =>
    ({ statusCode, contentType: contentType ?? defaultType, headers, body })
  if (body === undefined) return withBody(undefined, body)
  if (typeof body === 'string') return withBody('text/plain; charset=utf-8', body)
  if (body instanceof Uint8Array) return withBody('application/octet-stream', Buffer.from(body))
  return withBody(JSON_TYPE, JSON.stringify(body))
}
