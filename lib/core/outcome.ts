// The one place that decides what happens to a key when its handler ends. `outcomeOf` names how the handler
// ended, and `actionFor` looks that name up in the table.
import { DeferredWriteFailed, IdempotencyError, StoreError } from './errors.js'
import type { Operation } from './operation.js'
import type { Policy } from './policy.js'
import { type Decision, refuse } from './record.js'

export type Outcome =
  /** The handler gave an answer that is final. */
  | 'answer'
  /** The answer is final, but the handler threw or did not finish, so its writes through `tx` are not wanted. */
  | 'errorAnswer'
  /** The handler succeeded, but there is no answer to keep: it went to the raw response, or failed to serialize. */
  | 'lostAnswer'
  /** The handler said that nothing has happened. */
  | 'refusal'
  /** The handler was never called. */
  | 'notRun'
  /** The handler failed, perhaps after it had taken effect. */
  | 'failure'
  /** The client was told of a failure, but the handler went on and may have succeeded. */
  | 'lateSuccess'

/** What was seen of the answer that is about to go to the client. */
export interface ObservedAnswer {
  statusCode: number
  /** The status that the answer was first sent with, before serializers and hooks. Null if it began as an error. */
  sentStatusCode: number | null
  /** Set if the answer stands for an error. The error is wrapped because any value can be thrown. */
  thrown: { error: unknown } | null
  /** Set if the request failed validation, and the route left the refusal to its handler. */
  validationError: unknown
}

export function outcomeOf (observed: ObservedAnswer, operation: Operation): Outcome {
  const { statusCode, sentStatusCode, thrown, validationError } = observed
  // The answer changed after it was sent. The status that it was sent with says how the handler ended.
  if (sentStatusCode !== null && (thrown !== null || statusCode !== sentStatusCode)) {
    const sent = outcomeOf({ ...observed, statusCode: sentStatusCode, thrown: null }, operation)
    return sent === 'answer' && (thrown !== null || !isStored(statusCode, operation)) ? 'lostAnswer' : sent
  }
  if (thrown !== null) return outcomeOfThrow(thrown.error, observed, operation)
  if (validationError !== undefined && isRefusal(statusCode)) return 'refusal'
  if (isStored(statusCode, operation)) return 'answer'
  return isRefusal(statusCode) ? 'refusal' : 'failure'
}

// These statuses tell the client to retry, later or with other credentials, so by default they are not stored.
const NOT_FINAL = new Set([401, 403, 408, 409, 425, 429])

/** The default `shouldStore`. */
export function isFinal (statusCode: number): boolean {
  return statusCode < 500 && !NOT_FINAL.has(statusCode)
}

function isStored (statusCode: number, { policy, log }: Operation): boolean {
  try {
    const result: unknown = (policy.shouldStore ?? isFinal)(statusCode)
    if (typeof result !== 'boolean') throw new TypeError('it must return true or false')
    return result
  } catch (err) {
    log.error({ err }, 'shouldStore failed, so the answer is stored')
    return true
  }
}

// A 408 is what some timeouts send while the handler is still running.
function isRefusal (statusCode: number): boolean {
  return statusCode >= 400 && statusCode < 500 && statusCode !== 408
}

/** How an owner leaves a key that has no answer. */
export type Exit =
  /** The record is deleted, so any request may use the key. */
  | 'delete'
  /** The key stays bound to its request, which may run again. */
  | 'release'
  /** The key is listed for an operator, and a retry follows the route's `onAbandoned`. */
  | 'abandon'

/** `commit` stores the answer together with the writes through `tx`. Every other action rolls them back. */
export type Action = 'commit' | 'store' | Exit

// On a transactional route a rollback undoes the work, so a success that was not committed is only a failure.
const TABLE: Record<Outcome, Record<'plain' | 'transactional', Action | 'free' | 'onFailure'>> = {
  answer: { plain: 'commit', transactional: 'commit' },
  errorAnswer: { plain: 'store', transactional: 'store' },
  lostAnswer: { plain: 'store', transactional: 'onFailure' },
  refusal: { plain: 'free', transactional: 'free' },
  notRun: { plain: 'free', transactional: 'free' },
  failure: { plain: 'onFailure', transactional: 'onFailure' },
  lateSuccess: { plain: 'abandon', transactional: 'onFailure' }
}

/** What an attempt knows about effects that its outcome does not show. */
export interface History {
  /** The handler called `release()`. */
  readonly wasReleased: boolean
  /** An earlier attempt was abandoned. */
  readonly recovered: boolean
  /** `signal` aborted, which may have cut a call short. */
  readonly hasLostLease: boolean
  /** This attempt or an earlier one began a step, whether or not the step returned. */
  readonly hasBegunStep: boolean
  /** The request is saved, so that `resume` can finish it. */
  readonly isResumable: boolean
}

export function actionFor (outcome: Outcome, { transactional, onFailure }: Policy, history: History): Action {
  const action = TABLE[history.wasReleased ? 'refusal' : outcome][transactional ? 'transactional' : 'plain']
  if (action !== 'free' && action !== 'onFailure') return action
  if (action === 'onFailure' && (onFailure === 'keep' || history.isResumable)) return 'abandon'

  // The key is to be freed, but that must not erase what an earlier attempt or a step may have done.
  if (history.recovered || (history.hasLostLease && !transactional)) return 'abandon'
  return history.hasBegunStep ? 'release' : 'delete'
}

export function isExit (action: Action): action is Exit {
  return action !== 'commit' && action !== 'store'
}

// An ordinary request ends above. The rest is for thrown errors, and for handlers that go on after an answer.

// Apps often throw these as plain errors. On a route that never reruns, such an answer is stored: the handler cannot
// run again either way, and a retry learns more from that answer than from "outcome unknown".
const STORED_IF_THROWN = new Set([401, 403, 409])

function outcomeOfThrow (
  error: unknown, { statusCode, validationError }: ObservedAnswer, operation: Operation
): Outcome {
  const { shouldStore, transactional, onFailure, onAbandoned } = operation.policy
  const { expose, code } = Object(error) as { expose?: unknown, code?: unknown }
  // A store fault, a refusal by `run` and Fastify's timeout are not the handler's answer, whatever status they are given.
  if (error instanceof StoreError || error instanceof IdempotencyError || code === 'FST_ERR_HANDLER_TIMEOUT') {
    return 'failure'
  }
  // An error handler that sets no status leaves a 200, which must not be replayed as a success.
  if (statusCode < 400) return !transactional && isStored(500, operation) ? 'errorAnswer' : 'failure'

  // SDKs copy another server's status onto their errors, so only http-errors and Fastify errors count as the app's own.
  const isAppsOwn = expose === true || (typeof code === 'string' && code.startsWith('FST_')) ||
    (validationError !== undefined && error === validationError)
  if (validationError !== undefined && isAppsOwn && isRefusal(statusCode)) return 'refusal'
  if (isStored(statusCode, operation)) return 'errorAnswer'
  if (!isRefusal(statusCode)) return 'failure'
  if (isAppsOwn || shouldStore !== undefined) return 'refusal'
  const canRunAgain = onFailure === 'release' || onAbandoned === 'rerun'
  return !canRunAgain && STORED_IF_THROWN.has(statusCode) ? 'errorAnswer' : 'failure'
}

/**
 * What a handler did after an answer had been sent, by itself or by a timeout.
 * - `stopped`: it ended with that answer, or is a callback handler, of which nothing more can be seen.
 * - `threw`: it threw.
 * - `answered`: it gave an answer of its own.
 * - `continued`: it worked on and ended with no answer, on a route where a timeout may have answered for it.
 */
export type AfterAnswer = 'stopped' | 'threw' | 'answered' | 'continued'

/** Corrects an answer's outcome by what its handler did afterwards. */
export function outcomeAfter (outcome: Outcome, afterAnswer: AfterAnswer, statusCode: number): Outcome {
  switch (outcome) {
    case 'answer':
      if (statusCode < 400) return afterAnswer === 'threw' ? 'failure' : outcome
      return afterAnswer === 'threw' || afterAnswer === 'answered' ? 'errorAnswer' : outcome
    case 'refusal':
      if (afterAnswer === 'threw') return 'failure'
      return afterAnswer === 'answered' ? 'lateSuccess' : outcome
    case 'failure': return afterAnswer === 'answered' || afterAnswer === 'continued' ? 'lateSuccess' : outcome
    default: return outcome
  }
}

/** The refusal that replaces an answer which is not stored, or null if the client may get that answer. */
export function replacementFor (
  { statusCode, thrown }: ObservedAnswer, policy: Policy, history: History
): Decision | null {
  if (thrown?.error instanceof StoreError) return refuse('storeUnavailable')
  if (thrown?.error instanceof DeferredWriteFailed) return refuse('commitFailed')
  // The writes were rolled back, so the client must not get a success. An error handler's redirect is not one.
  const claimsSuccess = statusCode < (thrown === null ? 400 : 300)
  return policy.transactional && claimsSuccess && !history.wasReleased ? refuse('commitFailed') : null
}
