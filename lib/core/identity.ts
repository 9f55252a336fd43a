// Everything here is stored, or handed to other systems: changing a derivation needs a new format version.
import { hash, randomBytes } from 'node:crypto'
import { ByteWriter } from './byte-writer.js'
import { writeCanonical } from './canonical.js'

/** Every stored fingerprint starts with the version of its record's format. */
export const FORMAT_PREFIX = 'v1.'

// 132 bits of SHA-256: beyond any accident or second preimage, and half the memory in Redis.
const DIGEST_LENGTH = 22

export interface RequestParts {
  method: string
  path: string
  query: unknown
  body: unknown
}

function digest (text: string | Uint8Array): string {
  return hash('sha256', text, 'base64url').slice(0, DIGEST_LENGTH)
}

/** A scope is hashed because apps will use a credential as one. */
export function recordId (key: string, scope?: string): string {
  const escaped = key.includes('@') || key.includes('%') ? key.replace(/[@%]/g, encodeURIComponent) : key
  return scope === undefined ? escaped : `${escaped}@${digest(JSON.stringify(scope))}`
}

export function keyOf (id: string): string {
  return decodeURIComponent(id.split('@', 1)[0]!)
}

/** `credentials` is empty for a scoped or anonymous caller. The id salts them, so records cannot be linked. */
export function fingerprintOf (id: string, request: RequestParts, credentials: string): string {
  const ofRequest = FORMAT_PREFIX + digest(bytesOf(request))
  return credentials === '' ? ofRequest : `${ofRequest}.${digest(`${id}\n${credentials}`)}`
}

const requestWriter = new ByteWriter(64 * 1024)

function bytesOf ({ method, path, query, body }: RequestParts): Uint8Array {
  try {
    requestWriter.text(method)
    requestWriter.text(' ')
    requestWriter.text(normalizePath(path))
    requestWriter.text('\n')
    writeCanonical(requestWriter, query)
    requestWriter.text('\n')
    writeCanonical(requestWriter, body)
  } catch (error) {
    requestWriter.take()
    throw error
  }
  return requestWriter.take()
}

export function sameCredentials (fingerprint: string, other: string): boolean {
  const start = FORMAT_PREFIX.length + DIGEST_LENGTH
  return fingerprint.slice(start) === other.slice(start)
}

// RFC 3986, 6.2.2: `%7e`, `%7E` and `~` are one path.
function normalizePath (path: string): string {
  if (!path.includes('%')) return path
  return path.replace(/%[0-9a-f]{2}/gi, escape => {
    const character = String.fromCharCode(parseInt(escape.slice(1), 16))
    return /[\w.~-]/.test(character) ? character : escape.toUpperCase()
  })
}

export function operationIdOf (id: string, fingerprint: string): string {
  return uuidOf(`operation\n${id}\n${fingerprint}`)
}

export function stepKeyOf (operationId: string, step: string): string {
  return uuidOf(`step\n${operationId}\n${JSON.stringify(step)}`)
}

// A version 8 UUID, since every provider and column type takes one.
function uuidOf (text: string): string {
  const hex = hash('sha256', text, 'hex')
  const variant = '89ab'[parseInt(hex[16]!, 16) % 4]!
  return `${hex.slice(0, 8)}-${hex.slice(8, 12)}-8${hex.slice(13, 16)}-${variant}${hex.slice(17, 20)}-${hex.slice(20, 32)}`
}

/** Owner tokens have to be unique, not secret. */
export function tokenSource (): () => string {
  const prefix = randomBytes(9).toString('base64url')
  let count = 0
  return () => prefix + (count++).toString(36)
}
