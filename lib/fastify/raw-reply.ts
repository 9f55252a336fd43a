// What goes on below Fastify's hooks, on Node's own response.
import type { FastifyReply } from 'fastify'

/** Whether the client has left. An HTTP/2 response does not say so itself. */
export function isClosed ({ raw, request }: FastifyReply): boolean {
  return raw.destroyed || request.raw.socket?.destroyed === true
}

/** Calls `listener`, perhaps more than once, when the response ends, or closes after it was begun or hijacked. */
export function onRawAnswer (reply: FastifyReply, listener: () => void): void {
  const { raw } = reply
  const isBegun = (): boolean => reply.sent || raw.headersSent
  if (raw.writableEnded || (isClosed(reply) && isBegun())) return listener()

  // To a client that has left, `end` raises no event, so the call itself is watched.
  const end = raw.end as (...args: unknown[]) => typeof raw
  raw.end = (...args: unknown[]) => {
    end.apply(raw, args)
    listener()
    return raw
  }
  raw.once('close', () => { if (isBegun()) listener() })
}

/** Calls `listener` before a status goes out, in whatever way the response is written. */
export function beforeHead ({ raw }: FastifyReply, listener: (statusCode: number) => void): void {
  const writeHead = raw.writeHead as (...args: unknown[]) => typeof raw
  raw.writeHead = (statusCode: number, ...rest: unknown[]) => {
    listener(statusCode)
    return writeHead.call(raw, statusCode, ...rest)
  }
}
