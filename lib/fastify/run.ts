// `fastify.idempotency.run`: protects work that does not arrive as a request to a route.
import type { FastifyBaseLogger } from 'fastify'
import { type Answer, encodeWithinLimit, JSON_TYPE } from '../core/answer.js'
import { Attempt } from '../core/attempt.js'
import { NotCanonical } from '../core/canonical.js'
import { anyValue, checkOptions } from '../core/check-options.js'
import { AttemptContext, type IdempotencyContext } from '../core/context.js'
import type { Engine } from '../core/engine.js'
import { IdempotencyError, InvalidOption, Misuse } from '../core/errors.js'
import { contentDigest } from '../core/fingerprint.js'
import { runId } from '../core/identity.js'
import { checkKey } from '../core/key.js'
import { memoize } from '../core/memoize.js'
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

const { shouldStore, ...policyRules } = POLICY_RULES
// These four are checked where they are used. They are listed so that the message for an unknown option names them.
const RULES = { name: anyValue, key: anyValue, scope: anyValue, payload: anyValue, ...policyRules }

/** What the calls of one name share for as long as they pass the same options. */
interface Prepared {
  overrides: PolicyOptions
  endpoint: Endpoint
  log: Logger
}

/** `defaults` are the plugin's options. */
export function createRun (engine: Engine, defaults: PolicyOptions, canBegin: boolean, log: FastifyBaseLogger): Run {
  const lastOf = memoize((): { prepared?: Prepared } => ({}))
  // A call stops waiting for another owner when the app closes, as a request does when its connection is closed.
  const isClientGone = (): boolean => engine.isClosed

  // Checking options and building a policy cost more than the rest of a replay, so each name keeps its latest.
  function prepare (name: string, overrides: PolicyOptions): Prepared {
    const last = lastOf(name)
    if (last.prepared !== undefined && hasSameMembers(last.prepared.overrides, overrides)) return last.prepared
    const policy = policyOf({ ...defaults, ...checkOptions<object>('the options of run', overrides, RULES) })
    if (policy.transactional && !canBegin) throw new InvalidOption('"transactional" needs the Postgres store')
    const endpoint = new Endpoint(METHOD, name, policy)
    return (last.prepared = { overrides, endpoint, log: last.prepared?.log ?? log.child({ run: name }) })
  }

  return async function run<Value> (options: RunOptions, work: Work<Value>): Promise<RunResult<Value>> {
    if (typeof options !== 'object' || options === null || typeof work !== 'function') {
      throw new Misuse('run(options, fn) takes a function, after an object with "name", "key" and "scope"')
    }
    const { name, key: givenKey, scope, payload, ...overrides } = options
    const key = checkedKey(givenKey)
    const id = runId(name, key, scope)
    const { endpoint, log } = prepare(name, overrides)
    const operation = new Operation(endpoint, key, { id, fingerprint: fingerprintOf(name, payload) }, log, isClientGone)

    const admitted = await engine.admit(operation)
    return admitted instanceof Attempt ? await perform(admitted, work) : resultOrThrow(admitted, operation)
  }
}

function hasSameMembers (a: PolicyOptions, b: PolicyOptions): boolean {
  const names = Object.keys(b) as Array<keyof PolicyOptions>
  return names.length === Object.keys(a).length && names.every(name => name in a && a[name] === b[name])
}

function noCaller (): string {
  return ''
}

async function perform<Value> (attempt: Attempt, work: Work<Value>): Promise<RunResult<Value>> {
  const { operation } = attempt
  let value: Value
  try {
    value = await work(new AttemptContext(attempt))
  } catch (error) {
    await attempt.end('failure')
    const observed = { statusCode: 500, sentStatusCode: null, thrown: { error }, validationError: undefined }
    const replacement = replacementFor(observed, operation.policy, attempt)
    if (replacement === null) throw error
    return resultOrThrow(replacement, operation, error)
  }

  let answer: Answer
  try {
    answer = { statusCode: STATUS_CODE, contentType: JSON_TYPE, headers: null, body: JSON.stringify(value) }
  } catch (error) {
    await attempt.end('lostAnswer')
    throw new Misuse(
      `"${operation.endpoint.route}" ran, but its value cannot be stored as JSON: ${(error as Error).message}`
    )
  }
  const ending = attempt.end('answer', undefined, encodeWithinLimit(answer, operation))
  // Parsing here lets the store work in the meantime.
  const result = { value: valueOf<Value>(answer), replayed: false }
  const decision = await ending
  return decision === null ? result : resultOrThrow(decision, operation)
}

function resultOrThrow<Value> (decision: Decision, operation: Operation, cause?: unknown): RunResult<Value> {
  operation.reportDecision(decision)
  if (decision.kind === 'replay') return { value: valueOf(decision.answer), replayed: true }
  const problem = refusalProblem(decision.reason)
  const detail = decision.reason === 'otherRequest'
    ? 'This key was used with another payload, and that call may have taken effect.'
    : problem.detail
  throw refusal(problem, detail, cause)
}

// An operator may settle a key with text or bytes, which are then the value as they are.
function valueOf<Value> ({ contentType, body }: Answer): Value {
  return (typeof body === 'string' && contentType?.includes('json') === true ? JSON.parse(body) : body) as Value
}

function checkedKey (key: unknown): string {
  const parsed = checkKey(key)
  if (parsed.kind === 'key') return parsed.key
  if (parsed.kind === 'invalid') throw refusal(invalidKeyProblem(parsed.cause))
  throw new IdempotencyError(
    'idempotency_key_missing', 400, 'The idempotency key is missing. Use one value for every try at the same work.'
  )
}

function fingerprintOf (name: string, payload: unknown): Operation['fingerprint'] {
  try {
    const content = contentDigest({ method: METHOD, path: '', query: name, body: payload })
    return { content, caller: '', bytes: '', format1Caller: noCaller }
  } catch (error) {
    if (!(error instanceof NotCanonical)) throw error
    throw refusal(
      fingerprintProblem(error), `The payload has ${error.message}, so no fingerprint can be taken. Pass plain data.`
    )
  }
}

function refusal (problem: Problem, detail: string = problem.detail, cause?: unknown): IdempotencyError {
  return new IdempotencyError(problem.error, problem.status, detail, cause)
}
