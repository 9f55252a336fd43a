import { STATUS_CODES } from 'node:http'
import type { Socket } from 'node:net'
import type { FastifyError, FastifyReply, FastifyRequest, FastifySchemaValidationError } from 'fastify'
import fp from 'fastify-plugin'

export const PROBLEM_JSON = 'application/problem+json'

/** An error whose message is written for the client. Any other error is answered with a bare 500. */
export class Problem extends Error {
  constructor (readonly statusCode: number, readonly code: string, detail: string, options?: ErrorOptions) {
    super(detail, options)
  }

  /** The body follows RFC 9457, and has the same members as the idempotency plugin's refusals. */
  toBody (): string {
    const { statusCode: status, message: detail, code: error } = this
    const title = STATUS_CODES[status]
    return JSON.stringify({ type: 'about:blank', title, status, detail, error, error_description: detail })
  }
}

export const invalidRequest = (detail: string): Problem => new Problem(400, 'invalid_request', detail)

function toProblem (error: FastifyError | Problem, request: FastifyRequest): Problem {
  if (error instanceof Problem) return error
  const { statusCode = 500 } = error
  switch (statusCode) {
    case 404:
    case 414:
      return new Problem(404, 'not_found', 'There is nothing at this method and path.')
    case 413:
      return new Problem(413, 'body_too_large', `The body must be at most ${request.routeOptions.bodyLimit} bytes.`)
    case 415:
      return new Problem(415, 'unsupported_media_type', 'Send the body as JSON, with "Content-Type: application/json".')
  }
  if (statusCode < 500) return new Problem(statusCode, 'invalid_request', error.message)
  return new Problem(500, 'internal_error', 'The request failed. Send it again with the same Idempotency-Key.')
}

function sendProblem (error: FastifyError | Problem, request: FastifyRequest, reply: FastifyReply): void {
  const problem = toProblem(error, request)
  if (problem.statusCode >= 500) request.log.error({ err: error }, 'request failed')
  if (problem.statusCode === 503) reply.header('retry-after', '1')
  reply.code(problem.statusCode).removeHeader('location').type(PROBLEM_JSON).send(problem.toBody())
}

/** Words Ajv's first error for the client. A member's `description` says what it must be, here and in /docs. */
function describeSchemaError ([fault]: FastifySchemaValidationError[], part: string): Error {
  const { keyword, params, instancePath, parentSchema } = fault as FastifySchemaValidationError & {
    parentSchema: { description?: string, properties?: object }
  }
  if (keyword === 'required') return invalidRequest(`"${params.missingProperty}" is required.`)
  if (keyword === 'additionalProperties') {
    const known = Object.keys(parentSchema.properties ?? {}).join(', ')
    return invalidRequest(`"${params.additionalProperty}" is not known. The ${part} takes: ${known}.`)
  }
  if (instancePath === '') return invalidRequest(`The ${part} must be a JSON object.`)
  return invalidRequest(`"${instancePath.slice(1)}" must be ${parentSchema.description}.`)
}

function parserProblem (code: string): Problem {
  switch (code) {
    case 'HPE_HEADER_OVERFLOW': return new Problem(431, 'headers_too_large', 'The headers are too large.')
    case 'ERR_HTTP_REQUEST_TIMEOUT': return new Problem(408, 'request_timeout', 'The request did not arrive in time.')
    case 'HPE_INVALID_URL': return invalidRequest('The URL must be ASCII, with any other character percent-encoded.')
    default: return invalidRequest('The request is not valid HTTP.')
  }
}

/** Answers bytes that Node's HTTP parser refuses. They never become a request, so we write to the socket. */
function refuseConnection (error: { code: string }, socket: Socket): void {
  const problem = parserProblem(error.code)
  const body = problem.toBody()
  if (socket.writable) {
    socket.write(`HTTP/1.1 ${problem.statusCode} ${STATUS_CODES[problem.statusCode]}\r\nConnection: close\r\n` +
      `Content-Type: ${PROBLEM_JSON}\r\nContent-Length: ${Buffer.byteLength(body)}\r\n\r\n${body}`)
  }
  socket.destroy()
}

/** Fastify takes these error handlers only as options of its constructor. */
export const problemServerOptions = {
  schemaErrorFormatter: describeSchemaError,
  frameworkErrors: sendProblem,
  clientErrorHandler: refuseConnection
}

export default fp(async app => {
  app.setErrorHandler(sendProblem)
  app.setNotFoundHandler((request, reply) => sendProblem({ statusCode: 404 } as FastifyError, request, reply))
}, { name: 'problems' })
