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

  /** RFC 9457, with the same members as the idempotency plugin's refusals. */
  toBody (): string {
    return JSON.stringify({ type: 'about:blank', title: STATUS_CODES[this.statusCode], status: this.statusCode, detail: this.message, error: this.code })
  }
}

export const invalidRequest = (detail: string): Problem => new Problem(400, 'invalid_request', detail)

function toProblem (error: FastifyError | Problem, request: FastifyRequest): Problem {
  if (error instanceof Problem) return error
  const { statusCode = 500 } = error
  if (statusCode === 404 || statusCode === 414) return new Problem(404, 'not_found', 'There is nothing at this method and path.')
  if (statusCode === 413) return new Problem(413, 'body_too_large', `The body must be at most ${request.routeOptions.bodyLimit} bytes.`)
  if (statusCode === 415) return new Problem(415, 'unsupported_media_type', 'Send the body as JSON, with "Content-Type: application/json".')
  if (statusCode < 500) return new Problem(statusCode, 'invalid_request', error.message)
  return new Problem(500, 'internal_error', 'The request failed. Send it again with the same Idempotency-Key.')
}

function sendProblem (error: FastifyError | Problem, request: FastifyRequest, reply: FastifyReply): void {
  const problem = toProblem(error, request)
  if (problem.statusCode >= 500) request.log.error({ err: error }, 'request failed')
  if (problem.statusCode === 503) reply.header('retry-after', '1')
  reply.code(problem.statusCode).removeHeader('location').type(PROBLEM_JSON).send(problem.toBody())
}

/** Ajv stops at the first fault. A member's `description` says what it must be, in the docs and here. */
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

/** For what Node's HTTP parser refuses, which never becomes a request. */
function refuseConnection (error: { code: string }, socket: Socket): void {
  const problem = error.code === 'HPE_HEADER_OVERFLOW'
    ? new Problem(431, 'headers_too_large', 'The headers are too large.')
    : error.code === 'ERR_HTTP_REQUEST_TIMEOUT'
      ? new Problem(408, 'request_timeout', 'The request did not arrive in time.')
      : invalidRequest('The request is not valid HTTP.')
  const body = problem.toBody()
  if (socket.writable) {
    socket.write(`HTTP/1.1 ${problem.statusCode} ${STATUS_CODES[problem.statusCode]}\r\nConnection: close\r\n` +
      `Content-Type: ${PROBLEM_JSON}\r\nContent-Length: ${Buffer.byteLength(body)}\r\n\r\n${body}`)
  }
  socket.destroy()
}

/** The error paths that Fastify lets only its constructor set. */
export const problemServerOptions = {
  schemaErrorFormatter: describeSchemaError,
  frameworkErrors: sendProblem,
  clientErrorHandler: refuseConnection
}

export default fp(async app => {
  app.setErrorHandler(sendProblem)
  app.setNotFoundHandler((request, reply) => sendProblem({ statusCode: 404 } as FastifyError, request, reply))
}, { name: 'problems' })
