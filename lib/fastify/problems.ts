import type { FastifyRequest } from 'fastify'
import { type Answer, JSON_TYPE } from '../core/answer.js'
import type { NotCanonical } from '../core/canonical.js'
import type { RefusalReason } from '../core/record.js'

export const PROBLEM_KINDS = {
  idempotency_key_missing: { status: 400, title: 'Idempotency key missing' },
  idempotency_key_invalid: { status: 400, title: 'Idempotency key invalid' },
  idempotency_request_invalid: { status: 400, title: 'Request cannot be fingerprinted' },
  idempotency_key_in_progress: { status: 409, title: 'Request still in progress' },
  idempotency_response_not_stored: { status: 410, title: 'Answer not stored' },
  idempotency_request_too_large: { status: 413, title: 'Request too large to save' },
  idempotency_key_reused: { status: 422, title: 'Idempotency key reused' },
  idempotency_outcome_unknown: { status: 500, title: 'Outcome unknown' },
  idempotency_commit_failed: { status: 500, title: 'Transaction not committed' },
  idempotency_fingerprint_required: { status: 500, title: 'Route cannot fingerprint this body' },
  idempotency_store_unavailable: { status: 503, title: 'Idempotency store unavailable' }
} as const

export type ProblemCode = keyof typeof PROBLEM_KINDS

/** RFC 9457. The code is in `error` because Stripe's clients take a body without that member for a success. */
export interface Problem {
  type: string
  title: string
  status: number
  detail: string
  error: ProblemCode
  /** The same as `detail`. Stripe's client for Node reads its error's message here. */
  error_description: string
}

const PROBLEM_TYPE = 'application/problem+json; charset=utf-8'

type ErrorResponse = (problem: Problem, request: FastifyRequest) => unknown

const REFUSALS: Record<RefusalReason, [ProblemCode, detail: string]> = {
  otherRequest: ['idempotency_key_reused',
    'This key was used with another method, path, query or body. That request may have taken effect, so do not ' +
    'send it under a new key. Repeat it exactly. Use a new key only for a new operation.'],
  otherCaller: ['idempotency_key_reused',
    'This key was used with other credentials, headers or cookies. If this is a retry, the request may have ' +
    'taken effect: do not send it under a new key. Send it as it was first sent, or look up its result.'],
  inProgress: ['idempotency_key_in_progress',
    'A request with this key has not finished. Retry with the same key to get its answer.'],
  outcomeUnknown: ['idempotency_outcome_unknown',
    'An earlier request with this key failed or stopped before it answered, and may have taken effect. ' +
    'Find out whether it did before you use a new key.'],
  notStored: ['idempotency_response_not_stored',
    'The request with this key has finished, but its answer could not be kept. ' +
    'Look up its result; a new key would repeat it.'],
  storeUnavailable: ['idempotency_store_unavailable',
    'The store of idempotency keys is unavailable. Retry with the same key.'],
  commitFailed: ['idempotency_commit_failed',
    "The request's changes could not be committed, and were rolled back. Retry with the same key."]
}

function problem (code: ProblemCode, detail: string): Problem {
  const { title, status } = PROBLEM_KINDS[code]
  return { type: `urn:fastify-idempotency-key:${code}`, title, status, detail, error: code, error_description: detail }
}

export function refusalProblem (reason: RefusalReason): Problem {
  return problem(...REFUSALS[reason])
}

/** The usual details advise a retry with the same key, which is no help to a client that sent none. */
export function keylessProblem (reason: RefusalReason): Problem {
  return problem(REFUSALS[reason][0], reason === 'commitFailed'
    ? "The request's changes could not be committed, and were rolled back."
    : 'The request could not be completed, and may have taken effect. ' +
      'It had no idempotency key, so a retry could repeat it.')
}

/** `header` is null on a route that takes its key from somewhere else. */
export function missingKeyProblem (header: string | null): Problem {
  const what = header === null
    ? 'the value that this route uses as its idempotency key'
    : `the ${header} header with a unique value, such as a UUID`
  return problem('idempotency_key_missing', `Send ${what}, and send the same value when you retry.`)
}

export function invalidKeyProblem (cause: string): Problem {
  return problem('idempotency_key_invalid', `The idempotency key is not valid: ${cause}. Send one key, such as a UUID.`)
}

export function tooLargeProblem (maxBytes: number): Problem {
  return problem('idempotency_request_too_large',
    `The request did not run, because this route saves its requests and cannot save more than ${maxBytes} bytes. ` +
    'Send less.')
}

export function fingerprintProblem ({ clientsFault, message }: NotCanonical): Problem {
  return clientsFault
    ? problem('idempotency_request_invalid',
      `The request has ${message}, so no fingerprint can be taken. Correct it and send it again.`)
    : problem('idempotency_fingerprint_required',
      `The request did not run, because its body has ${message}. ` +
      'The route needs a "fingerprint" option that returns the body\'s content.')
}

export function answerFor (problem: Problem, request: FastifyRequest, errorResponse: ErrorResponse | undefined): Answer {
  const { status } = problem
  const headers = status === 409 || status === 503 ? { 'retry-after': '1' } : null
  if (errorResponse !== undefined) {
    try {
      const custom = errorResponse({ ...problem }, request)
      if (custom instanceof Promise) {
        custom.catch(() => {})
        throw new TypeError('it must return the body, not a promise')
      }
      const body: string | undefined = JSON.stringify(custom)
      const contentType = isProblem(custom) ? PROBLEM_TYPE : JSON_TYPE
      if (body !== undefined) return { statusCode: status, contentType, headers, body }
    } catch (err) {
      request.log.error({ err }, 'errorResponse failed, so the default body was sent')
    }
  }
  return { statusCode: status, contentType: PROBLEM_TYPE, headers, body: JSON.stringify(problem) }
}

function isProblem (body: unknown): boolean {
  const { title, status } = Object(body) as Partial<Problem>
  return title !== undefined && status !== undefined
}
