import type { FastifyReply, FastifyRequest } from 'fastify'
import type { Answer } from '../core/answer.js'
import { NotCanonical } from '../core/canonical.js'
import type { Admission, Engine } from '../core/engine.js'
import { Misuse, type StoreError } from '../core/errors.js'
import { fingerprintOf, recordId } from '../core/identity.js'
import { checkKey, type ParsedKey } from '../core/key.js'
import type { Operation, Outcome } from '../core/operation.js'
import type { RefusalReason, Verdict } from '../core/record.js'
import { checkScope } from '../core/scope.js'
import { credentialsOf } from './credentials.js'
import { Execution } from './execution.js'
import type { Settings } from './options.js'
import { answerFor, fingerprintProblem, invalidKeyProblem, missingKeyProblem, type Problem, refusalProblem } from './problems.js'
import { isClosed } from './raw-reply.js'
import { applyHead } from './reply-headers.js'
import { partsOf } from './request-parts.js'
import type { Done } from './route-contexts.js'
import { publish, type Subject } from './telemetry.js'

export interface ProtectedRoute {
  url: string
  methods: string[]
  settings: Settings
  engine: Engine
  /** Whether other code could answer while the handler is at work. */
  isInterruptible: boolean
}

export const TRANSACT_CONFLICT = 'uses @fastify/postgres\'s "transact", which could fail to commit after the answer is stored. ' +
  'Use config.idempotency.transactional and request.idempotency.tx instead'

const OUTCOME_OF: Partial<Record<RefusalReason, Outcome>> = {
  otherRequest: 'mismatch',
  otherCredentials: 'mismatch',
  inProgress: 'conflict',
  outcomeUnknown: 'abandoned',
  notStored: 'replayed'
}

/** One request to a protected route, from its key to the decision whether its handler runs. */
export class Exchange implements Operation, Subject {
  readonly route: ProtectedRoute
  readonly policy: Settings
  readonly request: FastifyRequest
  readonly reply: FastifyReply
  key = ''
  id = ''
  fingerprint = ''
  startedAtMs = 0
  /** Set once this request owns its key. */
  execution: Execution | null = null
  /** Some other hook has begun to answer, though Fastify does not count the reply as sent yet. */
  answered = false
  #ownAnswer: Answer | null = null

  constructor (route: ProtectedRoute, request: FastifyRequest, reply: FastifyReply) {
    this.route = route
    this.policy = route.settings
    this.request = request
    this.reply = reply
  }

  get routeUrl (): string {
    return this.route.url
  }

  isClientGone (): boolean {
    return this.answered || isClosed(this.reply)
  }

  report (outcome: Outcome, error?: StoreError): void {
    const hasStatus = outcome === 'executed' || outcome === 'replayed' || outcome === 'released'
    publish(this, outcome, hasStatus ? this.reply.statusCode : undefined, error)
  }

  /** Returns false if it has refused the request. With no key and none required, `key` stays empty. */
  acceptKey (parsed: ParsedKey): boolean {
    if (parsed.kind === 'key') this.key = parsed.key
    if (parsed.kind === 'key' || (parsed.kind === 'absent' && !this.policy.required)) return true
    // A blank key is refused even where none is required: its sender believes that it is protected.
    this.#refuse(parsed.kind === 'invalid' ? invalidKeyProblem(parsed.cause) : missingKeyProblem(this.policy.key === undefined))
    return false
  }

  /** Calls `done` if the handler is to run, and otherwise answers. */
  async admit (done: Done): Promise<void> {
    const { policy, request } = this
    try {
      if (policy.key !== undefined && !this.acceptKey(checkKey(await policy.key(request)))) return
      if (this.key === '') return done()
      if ((request as { pg?: unknown }).pg != null) throw new Misuse(`${request.method} ${this.routeUrl} ${TRANSACT_CONFLICT}`)

      const scope = policy.scope === undefined ? undefined : checkScope(await policy.scope(request))
      const body = policy.fingerprint === undefined ? request.body : await policy.fingerprint(request)
      this.id = recordId(this.key, scope)
      this.fingerprint = fingerprintOf(this.id, partsOf(request, body), scope === undefined ? credentialsOf(request) : '')
      if (this.#isAnswered()) return

      this.startedAtMs = performance.now()
      this.#follow(await this.route.engine.admit(this), done)
    } catch (error) {
      // A timeout may have answered while an option's function ran.
      if (this.startedAtMs === 0 && this.#isAnswered()) return request.log.error({ err: error }, 'the request failed after it had been answered')
      // To Fastify, a falsy error is no error, and the handler would run.
      if (!(error instanceof NotCanonical)) return done(error as Error || new Misuse(`an option's function threw ${String(error)}`))
      const problem = fingerprintProblem(error)
      if (!error.clientsFault) request.log.error(problem.detail)
      this.#refuse(problem)
    }
  }

  onSend (payload: unknown, done: Done): void {
    const own = this.#ownAnswer
    this.#ownAnswer = null
    this.answered = true
    if (own !== null) done(null, own.body)
    else if (this.execution !== null) this.execution.onSend(payload, done)
    else done(null, payload)
  }

  onError (error: unknown): void {
    this.answered = true
    if (this.execution !== null) this.execution.onError(error)
    // A hook failed on a replay, and the error that follows is none.
    else this.reply.removeHeader(this.policy.replayHeader)
  }

  /** Sets the reply's status and headers for a verdict, and returns the answer whose body is to follow. */
  present (verdict: Verdict): Answer {
    const answer = verdict.kind === 'replay' ? verdict.answer : answerFor(refusalProblem(verdict.reason), this.request, this.policy)
    applyHead(this.reply, answer)
    if (verdict.kind === 'replay') this.reply.header(this.policy.replayHeader, 'true')
    const outcome = verdict.kind === 'replay' ? 'replayed' : OUTCOME_OF[verdict.reason]
    if (outcome !== undefined) this.report(outcome)
    return answer
  }

  #follow (admission: Admission, done: Done): void {
    if (this.#isAnswered()) {
      if (admission.kind === 'run') admission.attempt.release()
    } else if (admission.kind === 'run') {
      this.execution = new Execution(this, admission.attempt)
      done()
    } else {
      this.#send(this.present(admission))
    }
  }

  #isAnswered (): boolean {
    return this.answered || this.reply.sent
  }

  #refuse (problem: Problem): void {
    if (this.#isAnswered()) return
    const answer = answerFor(problem, this.request, this.policy)
    applyHead(this.reply, answer)
    this.#send(answer)
  }

  // The body goes in at `onSend`, past the error handler, the serializer, and Fastify's guess at a content type.
  #send (answer: Answer): void {
    this.#ownAnswer = answer
    this.reply.send()
  }
}
