// A record's fingerprint says which request it belongs to. It is stored as text, in one of two formats:
//
//   v1.<content>[.<caller>]
//   v2.<content>.<caller>.<bytes>.<startedAt>.<method>.<route>
//
// New records have format 2. Changing a format, or what goes into one of its hashes, needs a new version.
import { createHash, type Hash } from 'node:crypto'
import { ByteWriter } from './byte-writer.js'
import { writeCanonical } from './canonical.js'
import { StoreError } from './errors.js'
import { digest, DIGEST_LENGTH, uuidOf } from './identity.js'

export interface RequestParts {
  method: string
  path: string
  query: unknown
  body: unknown
}

/** The hashes that identify a request. */
export interface Fingerprint {
  /** Of the method, path, query and body after validation. */
  readonly content: string
  /** Of the caller's credentials. It is empty for a scoped or anonymous caller. */
  readonly caller: string
  /** Of the request as it was sent, credentials included. It is empty where only `content` may decide. */
  readonly bytes: string
  /** Gives `caller` by the rules of format 1, which covered fewer credentials. */
  readonly format1Caller: () => string
}

/** Where and when a record's first attempt began. */
export interface Origin {
  method: string
  route: string
  /** In ISO 8601, by the clock of the instance that ran it. */
  startedAt: string
}

const writer = new ByteWriter(64 * 1024)

export function contentDigest ({ method, path, query, body }: RequestParts): string {
  try {
    writer.text(method)
    writer.text(' ')
    writer.text(normalizePath(path))
    writer.text('\n')
    writeCanonical(writer, query)
    writer.text('\n')
    writeCanonical(writer, body)
  } catch (error) {
    writer.take()
    throw error
  }
  return digest(writer.take())
}

// RFC 3986, 6.2.2: `%7e`, `%7E` and `~` are one path.
function normalizePath (path: string): string {
  if (!path.includes('%')) return path
  return path.replace(/%[0-9a-f]{2}/gi, escape => {
    const character = String.fromCharCode(parseInt(escape.slice(1), 16))
    return /[\w.~-]/.test(character) ? character : escape.toUpperCase()
  })
}

/** The record's id is hashed too, so that a reader of the store cannot tell which records share a caller. */
export function callerDigest (id: string, credentials: string): string {
  return credentials === '' ? '' : digest(`${id}\n${credentials}`)
}

/** Hashes a body as it arrives. Most bodies are one chunk, which is cheaper to hash in one call at the end. */
export class BytesDigest {
  #first: Buffer | string = ''
  #hash: Hash | null = null

  get isEmpty (): boolean {
    return this.#first === ''
  }

  update (chunk: Buffer | string): void {
    if (this.isEmpty) this.#first = chunk
    else (this.#hash ??= createHash('sha256').update(this.#first)).update(chunk)
  }

  /** `head` is the rest of the request. Its length is hashed too, so that no body can pass for a part of it. */
  digest (head: string): string {
    const tail = `${head}\n${head.length}`
    if (this.#hash !== null) return this.#hash.update(tail).digest('base64url').slice(0, DIGEST_LENGTH)
    if (typeof this.#first === 'string') writer.text(this.#first)
    else writer.bytes(this.#first)
    writer.text(tail)
    return digest(writer.take())
  }
}

/** Encodes a method and a route for `encodeFingerprint`. Stores rely on a fingerprint having no white space. */
export function encodeRoute (method: string, route: string): string {
  return `${method}.${encodeURI(route)}`
}

export function encodeFingerprint ({ content, caller, bytes }: Fingerprint, encodedRoute: string): string {
  return `v2.${content}.${caller}.${bytes}.${Date.now()}.${encodedRoute}`
}

/** Reads a fingerprint of format 2. */
export function decodeFingerprint (stored: string): Fingerprint {
  const [, content = '', caller = '', bytes = ''] = stored.split('.', 4)
  return { content, caller, bytes, format1Caller: () => '' }
}

export function assertKnownFormat (stored: string): void {
  if (stored.startsWith('v2.') || stored.startsWith('v1.')) return
  throw new StoreError('the record has a format that this version of the plugin does not know', false)
}

const CONTENT_START = 'v2.'.length
const CALLER_START = CONTENT_START + DIGEST_LENGTH + 1

/** Whether a stored fingerprint is of this very request, from this very caller. */
export function matches (stored: string, fingerprint: Fingerprint): boolean {
  return hasSameRequest(stored, fingerprint) && hasSameCaller(stored, fingerprint)
}

/** Whether the requests are equal after validation, or were sent with the same bytes. */
export function hasSameRequest (stored: string, fingerprint: Fingerprint): boolean {
  return hasSameBytes(stored, fingerprint) || stored.startsWith(fingerprint.content, CONTENT_START)
}

/** The credentials are among the bytes, so this also shows that the caller is the same. */
export function hasSameBytes (stored: string, { bytes }: Fingerprint): boolean {
  return bytes !== '' && stored.startsWith('v2.') && stored.startsWith(bytes, stored.indexOf('.', CALLER_START) + 1)
}

export function hasSameCaller (stored: string, fingerprint: Fingerprint): boolean {
  if (stored.startsWith('v1.')) return storedCallerOf(stored) === fingerprint.format1Caller()
  return stored.startsWith('v2.') && storedCallerOf(stored) === fingerprint.caller
}

export function storedCallerOf (stored: string): string {
  return stored[CALLER_START] === '.' ? '' : stored.slice(CALLER_START, CALLER_START + DIGEST_LENGTH)
}

/** Null for a record of format 1, which does not say. */
export function originOf (stored: string): Origin | null {
  const [, , , , startedAt, method, ...route] = stored.split('.')
  if (method === undefined) return null
  return { method, route: decodeURI(route.join('.')), startedAt: new Date(Number(startedAt)).toISOString() }
}

/** It comes from the stored fingerprint, so every attempt on a record has the id of the attempt that made it. */
export function operationIdOf (id: string, stored: string): string {
  const caller = storedCallerOf(stored)
  const content = stored.slice(CONTENT_START, CALLER_START - 1)
  // Both formats hash the text of format 1, so a scoped request keeps its id from one to the other.
  return uuidOf(`operation\n${id}\nv1.${content}${caller === '' ? '' : `.${caller}`}`)
}
