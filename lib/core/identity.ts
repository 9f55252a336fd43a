// These ids are stored or handed to other systems, so changing how one is derived needs a new record format.
import { hash, randomBytes } from 'node:crypto'
import { Misuse } from './errors.js'
import { checkKey, MAX_KEY_LENGTH } from './key.js'
import { memoize } from './memoize.js'

// 132 bits of SHA-256 rule out accidents and second preimages, in half the memory of the whole hash.
export const DIGEST_LENGTH = 22

export function digest (content: string | Uint8Array): string {
  return hash('sha256', content, 'base64url').slice(0, DIGEST_LENGTH)
}

/** Refuses any value that could put different callers in one key space, such as undefined, an object or NaN. */
export function checkScope (scope: unknown): string {
  if (typeof scope === 'string' && scope.trim() !== '') return scope
  if (Number.isSafeInteger(scope) || typeof scope === 'bigint') return String(scope)
  const found = scope == null || typeof scope === 'string' ? 'nothing' : `a value of type ${typeof scope}`
  throw new Misuse(`"scope" must name the caller with text or an exact whole number, but gave ${found}`)
}

/** The record's name in the store. The scope is hashed because some apps use a credential as their scope. */
export function recordId (key: string, scope?: string): string {
  return scope === undefined ? escapeKey(key) : `${escapeKey(key)}@${scopeDigest(scope)}`
}

/** The record's name for `run`. It hashes an array where `recordId` hashes a string, so no HTTP key gives the same id. */
export function runId (name: unknown, key: string, scope: unknown): string {
  if (typeof name !== 'string' || checkKey(name).kind !== 'key') {
    throw new Misuse(`"name" must be text of 1 to ${MAX_KEY_LENGTH} characters, with no control character`)
  }
  if (scope === undefined) throw new Misuse('"scope" is required: name the caller, or pass null for work that has none')
  return `${escapeKey(key)}@${cachedDigest(JSON.stringify([name, scope === null ? null : checkScope(scope)]))}`
}

function escapeKey (key: string): string {
  return key.includes('@') || key.includes('%') ? key.replace(/[@%]/g, encodeURIComponent) : key
}

const scopeDigest = memoize(scope => digest(JSON.stringify(scope)))
const cachedDigest = memoize(digest)

export function keyOf (id: string): string {
  return decodeURIComponent(id.split('@', 1)[0]!)
}

export function stepKeyOf (operationId: string, step: string): string {
  return uuidOf(`step\n${operationId}\n${JSON.stringify(step)}`)
}

/** Hashes text into a version 8 UUID, because every provider and column type accepts a UUID. */
export function uuidOf (text: string): string {
  const hex = hash('sha256', text, 'hex')
  const variant = '89ab'[parseInt(hex[16]!, 16) % 4]!
  return `${hex.slice(0, 8)}-${hex.slice(8, 12)}-8${hex.slice(13, 16)}-${variant}${hex.slice(17, 20)}-${hex.slice(20, 32)}`
}

/** Returns a function that makes owner tokens. A token has to be unique, but need not be secret. */
export function tokenSource (): () => string {
  const prefix = randomBytes(9).toString('base64url')
  let count = 0
  return () => prefix + (count++).toString(36)
}
