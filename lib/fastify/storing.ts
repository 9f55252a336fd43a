// Which answers are stored, and as what.
import { type Answer, encodeAnswer, UNKEPT_ANSWER } from '../core/answer.js'
import type { Exchange } from './exchange.js'
import { fitsIn } from './payload.js'

export function isStored ({ policy, request }: Exchange, statusCode: number): boolean {
  // With `attachValidation` the handler does the refusing, and that too leaves the key unused.
  if (request.validationError !== undefined && statusCode >= 400) return false
  try {
    const verdict: unknown = policy.shouldStore(statusCode)
    if (typeof verdict !== 'boolean') throw new TypeError('it must return true or false')
    return verdict
  } catch (err) {
    request.log.error({ err }, 'shouldStore failed, so the answer was stored')
    return true
  }
}

export function storedForm ({ policy, request }: Exchange, head: Answer, payload: unknown): string {
  if (payload === undefined || payload === null) return encodeAnswer(head)
  if ((typeof payload === 'string' || Buffer.isBuffer(payload)) && fitsIn(payload, policy.maxResponseBytes)) {
    head.body = payload
    return encodeAnswer(head)
  }
  request.log.warn('the answer is over maxResponseBytes, or is not text or bytes, so retries will get 410')
  return UNKEPT_ANSWER
}
