import type { FastifyReply } from 'fastify'
import { type Answer, type AnswerHeaders, isStoredHeader } from '../core/answer.js'

export type HeaderSnapshot = ReturnType<FastifyReply['getHeaders']>

/**
 * The status and headers as the handler left them. Headers that earlier hooks set (CORS, rate limits) are left out,
 * since those hooks set them afresh on a replay.
 */
export function headOf (reply: FastifyReply, before: HeaderSnapshot): Answer {
  const now = reply.getHeaders()
  let headers: AnswerHeaders | null = null
  for (const name in now) {
    const value = now[name]
    if (name === 'content-type' || value === undefined || value === before[name] || !isStoredHeader(name)) continue
    // Values are kept as the text that Node would write, because JSON would change a date and refuse a bigint.
    (headers ??= {})[name] = Array.isArray(value) ? value.map(String) : String(value)
  }
  for (const name in before) {
    if (now[name] === undefined && isStoredHeader(name)) (headers ??= {})[name] = null
  }
  const contentType = now['content-type'] === undefined ? undefined : String(now['content-type'])
  return { statusCode: reply.statusCode, contentType, headers, body: undefined }
}

export function applyHead (reply: FastifyReply, { statusCode, contentType, headers }: Answer): void {
  reply.code(statusCode)
  if (contentType !== undefined) reply.type(contentType)
  for (const name in headers) {
    const value = headers[name]
    if (value === null) reply.removeHeader(name)
    else reply.header(name, value)
  }
}

/** Takes back what the handler set, such as `Location`, when its answer is not the one to be sent. */
export function restoreHeaders (reply: FastifyReply, before: HeaderSnapshot): void {
  for (const name in reply.getHeaders()) reply.removeHeader(name)
  reply.headers(before)
}

/**
 * Lets a page on another origin read these headers, if it may read the answer at all. They are added even after a `*`,
 * because browsers do not take that for a wildcard on a request with credentials.
 */
export function exposeHeaders (reply: FastifyReply, names: string[]): void {
  if (!reply.hasHeader('access-control-allow-origin')) return
  const exposed = String(reply.getHeader('access-control-expose-headers') ?? '').match(/[^\s,]+/g) ?? []
  const missing = names.filter(name => !exposed.some(known => known.toLowerCase() === name.toLowerCase()))
  reply.header('access-control-expose-headers', [...exposed, ...missing].join(', '))
}
