import type { FastifyRequest } from 'fastify'
import { NotCanonical } from '../core/canonical.js'
import { BytesDigest, callerDigest, contentDigest, type Fingerprint, type RequestParts } from '../core/fingerprint.js'
import { recordId } from '../core/identity.js'
import type { Identity } from '../core/operation.js'
import type { LogNote } from '../core/telemetry.js'
import { callerOf, type Connection, connectionOf, COOKIE_PREFIX, type Credential } from './caller.js'
import { format1CredentialsOf } from './caller-format-1.js'

/** What binds a record with no scope to its caller. */
interface Binding {
  id: string
  credentials: string
  request: FastifyRequest
}

/**
 * A retry that matches by its bytes needs no other hash. A claim reads them all, before the handler can change the
 * body.
 */
class LazyFingerprint implements Fingerprint {
  readonly #parts: RequestParts
  readonly #binding: Binding | null
  #content: string | undefined
  #caller: string | undefined

  constructor (parts: RequestParts, readonly bytes: string, binding: Binding | null) {
    this.#parts = parts
    this.#binding = binding
  }

  get content (): string {
    return (this.#content ??= contentDigest(this.#parts))
  }

  get caller (): string {
    return (this.#caller ??= this.#binding === null ? '' : callerDigest(this.#binding.id, this.#binding.credentials))
  }

  format1Caller (): string {
    return this.#binding === null ? '' : callerDigest(this.#binding.id, format1CredentialsOf(this.#binding.request))
  }
}

/** Works out which record a request belongs to, and its fingerprint. It is made before any other hook has run. */
export class RequestIdentity {
  readonly #request: FastifyRequest
  readonly #keyHeader: string
  readonly #connection: Connection
  readonly #body: BytesDigest | null = null
  #credentials: Credential[] = []

  /** `keyHeader` is in lower case. */
  constructor (request: FastifyRequest, keyHeader: string, comparesBytes: boolean) {
    this.#request = request
    this.#keyHeader = keyHeader
    this.#connection = connectionOf(request)
    if (!comparesBytes || request.raw.readableDidRead) return
    const body = this.#body = new BytesDigest()
    // Unlike `on`, this does not start the stream, so the body's parser still gets every chunk.
    request.raw.prependListener('data', (chunk: Buffer | string) => body.update(chunk))
  }

  /**
   * Returns a function that gives the request's identity under a scope, or under none. `body` is the parsed body,
   * or what the route's `fingerprint` gave in its place.
   */
  read (key: string, body: unknown): (scope: string | undefined) => Identity {
    const request = this.#request
    // This is the URL as it was sent, because `rewriteUrl` may have taken a tenant out of it.
    const { originalUrl: url, method, query, headers, raw } = request
    const hasBody = hasContent(request)
    // A parser that leaves the stream to the handler gives undefined or null, which would hide any change in it.
    const isUnread = body === undefined ||
      (body === null && headers['content-type']?.toLowerCase().includes('json') !== true)
    if (isUnread && hasBody) throw new NotCanonical('content that was not read before the handler', false)

    const pathEnd = url.indexOf('?')
    const parts = { method, path: pathEnd === -1 ? url : url.slice(0, pathEnd), query, body }
    // A hook may have asked the client for a certificate since the request arrived.
    this.#connection.readCertificate(raw.socket)
    const caller = callerOf(request, this.#connection, this.#keyHeader)
    const credentials = caller.text
    this.#credentials = caller.credentials
    // Bytes may stand for the request only if we have seen all of them.
    const sawBody = this.#body !== null && (this.#body.isEmpty ? !hasBody : raw.readableEnded)
    const bytes = sawBody ? this.#body.digest(`${key}\n${method} ${url}\n${repeatedHeaders(headers)}\n${credentials}`) : ''

    return scope => {
      const id = recordId(key, scope)
      const binding = scope === undefined ? { id, credentials, request } : null
      return { id, fingerprint: new LazyFingerprint(parts, bytes, binding) }
    }
  }

  /** The log line for a key that is bound to another caller. It has the names that counted, and never their values. */
  get otherCallerNote (): LogNote {
    const names = [...new Set(this.#credentials.map(([name]) => name))]
    return {
      message: 'refused: this idempotency key is bound to another caller. If one of the headers or cookies named here ' +
        'changes between retries, set "scope", with "previouslyUnscoped" for the keys that are already stored',
      fields: {
        headers: names.filter(name => !name.startsWith(COOKIE_PREFIX)),
        cookies: names.filter(name => name.startsWith(COOKIE_PREFIX)).map(name => name.slice(COOKIE_PREFIX.length))
      }
    }
  }
}

/**
 * These headers identify nobody, but a hook may turn them into a merchant, a currency or a version in the body. A true
 * retry repeats them, so requests match by their bytes only if these are the same too.
 */
function repeatedHeaders (headers: FastifyRequest['headers']): string {
  const { accept = '', origin = '', referer = '', prefer = '' } = headers
  return `${headers['content-type'] ?? ''}\n${headers['content-language'] ?? ''}\n${headers['accept-language'] ?? ''}\n` +
    `${headers['accept-version'] ?? ''}\n${headers['if-match'] ?? ''}\n${accept}\n${origin}\n${referer}\n${prefer}`
}

function hasContent ({ headers, raw }: FastifyRequest): boolean {
  const length = headers['content-length']
  if (length !== undefined) return Number(length) > 0
  return headers['transfer-encoding'] !== undefined || (raw.httpVersionMajor === 2 && headers['content-type'] !== undefined)
}
