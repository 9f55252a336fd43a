// Watches Node's own response, which a handler can write to without passing any of Fastify's hooks.
import type { FastifyReply } from 'fastify'
import { Misuse } from '../core/errors.js'

const RAW_ANSWER =
  'a transactional route must answer once, through reply.send or a returned value, not reply.raw or reply.hijack'

/** Whether the client has left. An HTTP/2 response does not say so itself. */
export function isClosed ({ raw, request }: FastifyReply): boolean {
  return raw.destroyed || request.raw.socket?.destroyed === true
}

/** Calls `listener`, perhaps more than once, when the response ends, or closes after it was begun or hijacked. */
export function onRawAnswer (reply: FastifyReply, listener: () => void): void {
  const { raw } = reply
  const isBegun = (): boolean => reply.sent || raw.headersSent
  if (raw.writableEnded || (isClosed(reply) && isBegun())) return listener()

  // If the client has left, `end` raises no event, so we watch the call itself.
  const end = raw.end as (...args: unknown[]) => typeof raw
  function watchedEnd (...args: unknown[]): typeof raw {
    end.apply(raw, args)
    listener()
    return raw
  }
  raw.end = watchedEnd
  raw.once('close', () => { if (isBegun()) listener() })
}

/**
 * On a transactional route, a raw answer would reach the client before the commit. So `hijack` throws, and a status
 * that `isAllowed` refuses closes the connection, in whatever way the response is written.
 */
export function forbidRawAnswers (
  reply: FastifyReply, isAllowed: (statusCode: number) => boolean, onClosed: () => void
): void {
  const { raw } = reply
  const writeHead = raw.writeHead as (...args: unknown[]) => typeof raw
  function checkedWriteHead (statusCode: number, ...rest: unknown[]): typeof raw {
    if (!isAllowed(statusCode)) {
      // This may run in a callback, where a throw would end the process.
      const err = new Misuse(RAW_ANSWER)
      reply.log.error({ err }, 'the connection was closed, because the transaction had not committed')
      raw.destroy()
      onClosed()
    }
    return writeHead.call(raw, statusCode, ...rest)
  }
  raw.writeHead = checkedWriteHead
  reply.hijack = refuseHijack
}

function refuseHijack (): never {
  throw new Misuse(RAW_ANSWER)
}
