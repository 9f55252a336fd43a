import type { FastifyRequest } from 'fastify'
import { NotCanonical } from '../core/canonical.js'
import type { RequestParts } from '../core/identity.js'

/** What makes two requests the same one. `body` is the parsed body, or what `fingerprint` gave in its place. */
export function partsOf (request: FastifyRequest, body: unknown): RequestParts {
  // A parser that leaves the stream to the handler gives one of these, and so would hide any change.
  const isUnread = body === undefined || (body === null && request.headers['content-type']?.toLowerCase().includes('json') !== true)
  if (isUnread && hasContent(request)) throw new NotCanonical('content that was not read before the handler', false)

  // The URL as it was sent, since `rewriteUrl` may have taken a tenant out of it.
  const { originalUrl: url, method, query } = request
  const pathEnd = url.indexOf('?')
  return { method, path: pathEnd === -1 ? url : url.slice(0, pathEnd), query, body }
}

function hasContent ({ headers, raw }: FastifyRequest): boolean {
  const length = headers['content-length']
  if (length !== undefined) return Number(length) > 0
  return headers['transfer-encoding'] !== undefined || (raw.httpVersionMajor === 2 && headers['content-type'] !== undefined)
}
