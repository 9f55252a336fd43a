// Reads from a request everything that may tell one caller from another. A record with no scope is bound to it.
import type { TLSSocket } from 'node:tls'
import type { FastifyRequest } from 'fastify'
import { sortBy } from '../core/canonical.js'
import { memoize } from '../core/memoize.js'
import { ANONYMOUS_COOKIES, ANONYMOUS_HEADERS } from './anonymous-names.js'

/** A header or a cookie that counts towards the caller. A cookie's name has `COOKIE_PREFIX`, which no header's can. */
export type Credential = [name: string, value: string]

export const COOKIE_PREFIX = 'cookie '

const isAnonymousHeader = new RegExp(`^${patternOf([...ANONYMOUS_HEADERS, ':method', ':path', ':scheme'])}$`, 'i')
// This one is tried at the start of each cookie, so that no text is cut out for one that does not count.
const startsAnonymousCookie = new RegExp(` *${patternOf(ANONYMOUS_COOKIES)} *=`, 'iy')

/** The name under which a raw header counts, or null if it does not. */
const countedName = memoize(name => {
  if (isAnonymousHeader.test(name)) return null
  return name === ':authority' ? 'host' : name.toLowerCase()
})

const IS_ADDRESS = /^(?:localhost\.?|\d+\.\d+\.\d+\.\d+|\[[\da-f:.]+\])(?::\d*)?$/

// These headers count only in part, or can be spelled in several ways. An empty result does not count.
const NORMALIZERS = new Map<string, (value: string) => string>([
  ['authorization', normalizeScheme],
  ['host', memoize(hostNameOf)],
  ['x-forwarded-host', value => value.split(',').map(hostNameOf).filter(host => host !== '').join()],
  ['forwarded', value => parameters(value, /\bhost="?([^";,]*)/gi).map(hostNameOf).filter(host => host !== '').join()],
  ['signature', keyIdsOf],
  ['signature-input', keyIdsOf]
])

// A hook may set these from something else that it trusts, so they also count as the hooks left them.
const CREDENTIAL_HEADERS = ['authorization', 'cookie', 'x-api-key'] as const

/** Everything that counts towards a request's caller. */
export interface Caller {
  /** In the order of their names. */
  readonly credentials: Credential[]
  readonly text: string
}

type AnySocket = Pick<TLSSocket, 'destroyed'> & Partial<Pick<TLSSocket, 'encrypted' | 'getPeerCertificate'>>

/** What a connection's last request had. The next one usually has the same, and parsing it costs more than comparing. */
export class Connection {
  #certificate = ''
  #rawHeaders: string[] = []
  #keyHeader = ''
  #names: Array<string | null> = []
  #caller: Caller | null = null

  /** The certificate is kept, because it is gone from the socket once the client hangs up. */
  readCertificate (socket: AnySocket | undefined): void {
    if (this.#certificate !== '' || socket?.encrypted !== true) return
    this.#certificate = socket.getPeerCertificate?.()?.fingerprint256 ?? ''
    if (this.#certificate !== '') this.#caller = null
  }

  /** The credentials are read from the raw headers, because a hook may delete what it has read. */
  callerOf (rawHeaders: string[], keyHeader: string): Caller {
    if (this.#caller !== null && keyHeader === this.#keyHeader && this.#hasSameCredentials(rawHeaders)) return this.#caller
    const credentials: Credential[] = this.#certificate === '' ? [] : [['client certificate', this.#certificate]]
    this.#rawHeaders = rawHeaders.slice()
    this.#keyHeader = keyHeader
    this.#names = []
    for (let i = 0; i < rawHeaders.length; i += 2) {
      const counted = countedName(rawHeaders[i]!)
      const name = counted === keyHeader ? null : counted
      this.#names.push(name)
      if (name !== null) addHeader(credentials, name, rawHeaders[i + 1]!)
    }
    return (this.#caller = callerWith(credentials))
  }

  #hasSameCredentials (rawHeaders: string[]): boolean {
    const last = this.#rawHeaders
    if (rawHeaders.length !== last.length) return false
    for (let i = 0; i < last.length; i += 2) {
      if (rawHeaders[i] !== last[i] || (this.#names[i >> 1] !== null && rawHeaders[i + 1] !== last[i + 1])) return false
    }
    return true
  }
}

const connections = new WeakMap<object, Connection>()

/** Call this as a request arrives, while the client is still connected. */
export function connectionOf ({ raw }: FastifyRequest): Connection {
  const socket = raw.socket as AnySocket | undefined
  const key = (raw as { stream?: { session?: object } }).stream?.session ?? socket ?? raw
  let connection = connections.get(key)
  if (connection === undefined) connections.set(key, connection = new Connection())
  connection.readCertificate(socket)
  return connection
}

/** `keyHeader` is the lower-case name of the header that carries the key, which says nothing about the caller. */
export function callerOf (
  { headers, raw: { rawHeaders } }: FastifyRequest, connection: Connection, keyHeader: string
): Caller {
  const sent = connection.callerOf(rawHeaders, keyHeader)
  const others: Credential[] = []
  for (const name of CREDENTIAL_HEADERS) {
    const value = headers[name]
    if (value === undefined || countedName(rawHeaders[rawHeaders.indexOf(value as string) - 1] ?? '') === name) continue
    addHeader(others, name, String(value))
  }
  if (others.length === 0) return sent
  const known = new Set(sent.credentials.map(String))
  return callerWith([...sent.credentials, ...others.filter(credential => !known.has(String(credential)))])
}

function callerWith (credentials: Credential[]): Caller {
  let text = ''
  // The sort is stable and by name only, because of two cookies with one name an app reads the first.
  for (const [name, value] of sortBy(credentials, credential => credential[0])) text += `${name}=${value}\n`
  return { credentials, text }
}

function addHeader (credentials: Credential[], name: string, rawValue: string): void {
  if (name === 'cookie') return addCookies(credentials, rawValue)
  const value = NORMALIZERS.get(name)?.(rawValue) ?? rawValue
  if (value !== '') credentials.push([name, value])
}

function addCookies (credentials: Credential[], header: string): void {
  for (let start = 0, end = 0; end !== -1; start = end + 1) {
    end = header.indexOf(';', start)
    startsAnonymousCookie.lastIndex = start
    if (startsAnonymousCookie.test(header)) continue
    const pair = header.slice(start, end === -1 ? header.length : end)
    // A cookie with no "=" has a value and no name.
    const nameEnd = pair.indexOf('=')
    const name = nameEnd === -1 ? '' : pair.slice(0, nameEnd).trim()
    const value = pair.slice(nameEnd + 1).trim()
    if (name !== '' || value !== '') credentials.push([COOKIE_PREFIX + name, value])
  }
}

/** Only the scheme ignores letter case. A value with no space in it is a bare secret. */
export function normalizeScheme (authorization: string): string {
  const schemeEnd = authorization.indexOf(' ')
  if (schemeEnd === -1) return authorization
  return `${authorization.slice(0, schemeEnd).toLowerCase()} ${authorization.slice(schemeEnd).trimStart()}`
}

/** An address or a port may differ from one instance to the next, so only a name counts. */
function hostNameOf (host: string): string {
  const name = host.trim().toLowerCase()
  return IS_ADDRESS.test(name) ? '' : name.replace(/\.?:\d*$|\.$/, '')
}

/** A signature changes with each attempt, but the key that it names does not. */
function keyIdsOf (header: string): string {
  return parameters(header, /\bkeyid=("(?:[^"\\]|\\.)*"|[^\s;,]*)/gi).join()
}

function parameters (header: string, pattern: RegExp): string[] {
  return Array.from(header.matchAll(pattern), match => match[1]!)
}

function patternOf (names: readonly string[]): string {
  const escaped = names.map(name => name.replace(/[^\w*-]/g, '\\$&'))
  const whole = escaped.filter(name => !name.endsWith('*'))
  const prefixes = escaped.filter(name => name.endsWith('*')).map(name => name.slice(0, -1))
  return `(?:${whole.join('|')}|(?:${prefixes.join('|')})[^=;]*)`
}
