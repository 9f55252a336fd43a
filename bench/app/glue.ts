// What the peers need around them to protect a Fastify route, kept as thin as it can be.
import { hash } from 'node:crypto'
import type { FastifyReply, FastifyRequest } from 'fastify'

/** The body stays serialized, so a replay does not serialize it again. */
export type Answer = { status: number, location?: string, body: string }

export const keyOf = (request: FastifyRequest): string => request.headers['idempotency-key'] as string

/** The peers hash JSON only. A digest spares them a Buffer's slow JSON form. */
export function bodyOf ({ body }: FastifyRequest): Record<string, unknown> {
  return Buffer.isBuffer(body) ? { digest: hash('sha256', body) } : body as Record<string, unknown>
}

export function capture (reply: FastifyReply, result: unknown): Answer {
  return {
    status: reply.statusCode,
    location: reply.getHeader('location') as string | undefined,
    body: typeof result === 'string' ? result : reply.serialize(result) as string
  }
}

/** Sets the status and headers, and returns the body for the handler to return. */
export function present (reply: FastifyReply, { status, location, body }: Answer): string {
  reply.code(status).type('application/json; charset=utf-8')
  if (location) reply.header('location', location)
  return body
}
