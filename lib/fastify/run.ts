// `fastify.idempotency.run`: protects work that does not arrive as a request to a route.
import { type Answer, encodeWithinLimit, JSON_TYPE } from '../core/answer.js'
import { Attempt } from '../core/attempt.js'
import { NotCanonical } from '../core/canonical.js'
import { checkOptions, type Rule } from '../core/check-options.js'
import { AttemptContext, type IdempotencyContext } from '../core/context.js'
import type { Engine } from '../core/engine.js'
import { InvalidOption, Misuse, RunRefused } from '../core/errors.js'
import { contentDigest } from '../core/fingerprint.js'
import { runId } from '../core/identity.js'
import { checkKey } from '../core/key.js'
import { Endpoint, Operation } from '../core/operation.js'
import { replacementFor } from '../core/outcome.js'
import { POLICY_RULES, policyOf, type PolicyOptions } from '../core/policy.js'
import type { Decision } from '../core/record.js'
import type { Logger } from '../core/telemetry.js'
import { fingerprintProblem, invalidKeyProblem, type Problem, refusalProblem } from './problems.js'

export interface RunOptions extends Omit<PolicyOptions, 'shouldStore'> {
  /** The kind of work, such as `order.created`. Each name has its own keys, which no HTTP request can reach. */
  name: string
  key: string | number | bigint
  /** Who the work is for, or null if it has no caller. */
  scope: string | number | bigint | null
  /** What the work is about. The same key with another payload is refused. */
  payload?: unknown
}

export interface RunResult<Value> {
  /** What the function returned, after a trip through JSON, so that every call sees the same value. */
  value: Value
  /** True if the value is an earlier call's. */
  replayed: boolean
}

export type Work<Value> = (context: IdempotencyContext) => Value | Promise<Value>
export type Run = <Value>(options: RunOptions, work: Work<Value>) => Promise<RunResult<Value>>

/** Stands for the HTTP method in fingerprints, events and reports. */
const METHOD = 'run'
const STATUS_CODE = 200

const checkedLater: Rule = { expected: 'any value', accepts: () => true }
const { shouldStore, ...policyRules } = POLICY_RULES
const RULES = { name: checkedLater, key: checkedLater, scope: checkedLater, payload: checkedLater, ...policyRules }

/** `defaults` are the plugin's options. */
export function createRun (engine: Engine, defaults: PolicyOptions, canBegin: boolean, log: Logger): Run {
  return async function run<Value> (options: RunOptions, work: Work<Value>): Promise<RunResult<Value>> {
    const policy = policyOf({ ...defaults, ...checkOptions('the options of run', options, RULES) })
    if (typeof work !== 'function') throw new Misuse('run(options, fn) takes a function')
    if (policy.transactional && !canBegin) throw new InvalidOption('"transactional" needs the Postgres store')
    const key = keyOf(options)
    const identity = { id: runId(options.name, key, options.scope), fingerprint: fingerprintOf(options) }
    const operation = new Operation(new Endpoint(METHOD, options.name, policy), key, identity, log, isClientGone)

    const admitted = await engine.admit(operation)
    return admitted instanceof Attempt ? perform(admitted, work) : resultOf(admitted, operation)
  }
}

function noCaller (): string {
  return ''
}

function isClientGone (): boolean {
  return false
}

async function perform<Value> (attempt: Attempt, work: Work<Value>): Promise<RunResult<Value>> {
  const { operation } = attempt
  let value: Value
  try {
    value = await work(new AttemptContext(attempt))
  } catch (error) {
    await attempt.end('failure')
    const response = { statusCode: 500, sentStatusCode: null, thrown: { error }, validationError: undefined }
    const replacement = replacementFor(response, operation.policy, attempt)
    if (replacement === null) throw error
    return resultOf(replacement, operation, error)
  }

  let answer: Answer
  try {
    answer = { statusCode: STATUS_CODE, contentType: JSON_TYPE, headers: null, body: JSON.stringify(value) }
  } catch (error) {
    await attempt.end('lostAnswer')
    throw new Misuse(`"${operation.endpoint.route}" ran, but its value cannot be stored as JSON: ${(error as Error).message}`)
  }
  const decision = await attempt.end('answer', undefined, encodeWithinLimit(answer, operation))
  return decision === null ? { value: valueOf(answer), replayed: false } : resultOf(decision, operation)
}

function resultOf<Value> (decision: Decision, operation: Operation, cause?: unknown): RunResult<Value> {
  operation.reportDecision(decision)
  if (decision.kind === 'replay') return { value: valueOf(decision.answer), replayed: true }
  const problem = refusalProblem(decision.reason)
  const isReused = decision.reason === 'otherRequest'
  throw refusal(problem, isReused ? 'This key was used with another payload, and that call may have taken effect.' : undefined, cause)
}

// An operator may settle a key with text or bytes, which are then the value as they are.
function valueOf<Value> ({ contentType, body }: Answer): Value {
  return (typeof body === 'string' && contentType?.includes('json') === true ? JSON.parse(body) : body) as Value
}

function keyOf ({ key }: RunOptions): string {
  const parsed = checkKey(key)
  if (parsed.kind === 'key') return parsed.key
  if (parsed.kind === 'invalid') throw refusal(invalidKeyProblem(parsed.cause))
  throw new RunRefused('idempotency_key_missing', 400, 'run needs a "key" that is the same for each try at the same work.')
}

function fingerprintOf ({ name, payload }: RunOptions): Operation['fingerprint'] {
  try {
    return { content: contentDigest({ method: METHOD, path: '', query: name, body: payload }), caller: '', bytes: '', format1Caller: noCaller }
  } catch (error) {
    if (!(error instanceof NotCanonical)) throw error
    throw refusal(fingerprintProblem(error), `The payload has ${error.message}, so no fingerprint can be taken. Pass plain data.`)
  }
}

function refusal (problem: Problem, detail: string = problem.detail, cause?: unknown): RunRefused {
  return new RunRefused(problem.error, problem.status, detail, cause)
}
