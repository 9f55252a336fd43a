import type { FastifyReply, FastifyRequest } from 'fastify'
import type { Answer } from '../core/answer.js'
import { Attempt } from '../core/attempt.js'
import { NotCanonical } from '../core/canonical.js'
import type { Engine } from '../core/engine.js'
import { Misuse } from '../core/errors.js'
import { checkScope } from '../core/identity.js'
import { checkKey, type ParsedKey } from '../core/key.js'
import { KeylessOperation, needsAttempt } from '../core/keyless.js'
import { type Endpoint, Operation, Reporter } from '../core/operation.js'
import type { Decision } from '../core/record.js'
import { MAX_SAVED_REQUEST_BYTES } from '../core/saved-request.js'
import { HandlerRun } from './handler-run.js'
import type { RouteSettings } from './options.js'
import {
  answerFor, fingerprintProblem, invalidKeyProblem, keylessProblem, missingKeyProblem, type Problem, refusalProblem,
  tooLargeProblem
} from './problems.js'
import { isClosed } from './raw-reply.js'
import { applyHead } from './reply-headers.js'
import { RequestIdentity } from './request-identity.js'
import { copyForResume } from './resume.js'
import type { Done } from './route-contexts.js'

export interface ProtectedRoute {
  /** One for each protected method. */
  endpoints: Map<string, Endpoint>
  /** Fastify's constraints, such as a version or a host. */
  constraints: object
  settings: RouteSettings
  engine: Engine
  /** Whether a timeout or a hook could answer while the handler is running. */
  isInterruptible: boolean
}

export const TRANSACT_CONFLICT = 'uses @fastify/postgres\'s "transact", which could fail to commit after the answer is ' +
  'stored. Use config.idempotency.transactional and request.idempotency.tx instead'

/** One request to a protected route, from its key to the decision whether its handler runs. */
export class RequestState {
  /** Set once this request has an attempt. */
  run: HandlerRun | null = null
  readonly #route: ProtectedRoute
  readonly #endpoint: Endpoint
  readonly #request: FastifyRequest
  readonly #reply: FastifyReply
  readonly #identity: RequestIdentity
  /** Fastify's own `reply.send`. */
  readonly #send: (payload: unknown) => void
  #key = ''
  /** Something has begun to answer. Fastify's `reply.sent` says so only once the answer has been written. */
  #isAnswering = false
  /** A replay or a problem that is on its way to `onSend`. */
  #ownAnswer: Answer | null = null

  constructor (route: ProtectedRoute, endpoint: Endpoint, request: FastifyRequest, reply: FastifyReply) {
    this.#route = route
    this.#endpoint = endpoint
    this.#request = request
    this.#reply = reply
    const { lowerCaseHeader, fingerprint } = route.settings
    this.#identity = new RequestIdentity(request, lowerCaseHeader, fingerprint === undefined)
    this.#send = reply.send.bind(reply)
    // This is a bound method because V8 allocates a function literal that is assigned to a property in the old heap,
    // where it would keep the whole request in memory until a full garbage collection.
    reply.send = this.#onSendCall.bind(this)
  }

  get isAnswered (): boolean {
    return this.#isAnswering || this.#reply.sent
  }

  /** Returns false if it has refused the request. With no key and none required, the key stays empty. */
  acceptKey (parsed: ParsedKey): boolean {
    const { required, key, header } = this.#route.settings
    if (parsed.kind === 'key') this.#key = parsed.key
    if (parsed.kind === 'key' || (parsed.kind === 'absent' && !required)) return true
    // A blank key is refused even where none is required, because its sender believes that it is protected.
    if (parsed.kind === 'invalid') this.#refuse(invalidKeyProblem(parsed.cause))
    else this.#refuse(missingKeyProblem(key === undefined ? header : null))
    return false
  }

  /** Claims the key. It calls `done` if the handler is to run, and otherwise answers. */
  async admit (done: Done): Promise<void> {
    const { settings, engine, constraints, isInterruptible } = this.#route
    const request = this.#request
    let operation: Operation | undefined
    try {
      if (settings.key !== undefined && !this.acceptKey(checkKey(await settings.key(request)))) return
      const hasKey = this.#key !== ''
      if (!hasKey) new Reporter(this.#endpoint, '', request.log).report('unprotected')
      if (!hasKey && !needsAttempt(settings)) return done()
      const usesTransact = (request as { pg?: unknown }).pg != null
      if (usesTransact) throw new Misuse(`${request.method} ${this.#endpoint.route} ${TRANSACT_CONFLICT}`)

      let scope: string | undefined
      if (hasKey && settings.scope !== undefined) {
        const given = settings.scope(request)
        scope = checkScope(typeof given === 'object' ? await given : given)
      }
      const body = hasKey && settings.fingerprint !== undefined ? await settings.fingerprint(request) : request.body
      if (this.isAnswered) return
      operation = hasKey ? this.#operationFor(scope, body) : new KeylessOperation(this.#endpoint, request.log)

      const result = await engine.admit(operation)
      if (this.isAnswered) {
        // A timeout answered during the claim, so the handler will not run.
        if (result instanceof Attempt) result.end('notRun')
      } else if (result instanceof Attempt) {
        if (hasKey && settings.resume !== undefined && !await copyForResume(result, request, scope, constraints)) {
          return this.#refuse(tooLargeProblem(MAX_SAVED_REQUEST_BYTES))
        }
        const present = (decision: Decision): Answer => this.#present(decision, result.operation)
        this.run = new HandlerRun(result, this.#reply, isInterruptible, this.#send, present)
        done()
      } else {
        this.#sendOwn(this.#present(result, operation))
      }
    } catch (error) {
      if (operation !== undefined || !this.isAnswered) this.#fail(error, done)
      else request.log.error({ err: error }, 'the request failed after its answer')
    }
  }

  #operationFor (scope: string | undefined, body: unknown): Operation {
    const identityUnder = this.#identity.read(this.#key, body)
    const isClientGone = (): boolean => this.#isAnswering || isClosed(this.#reply)
    const operation = new Operation(this.#endpoint, this.#key, identityUnder(scope), this.#request.log, isClientGone)
    if (scope !== undefined && this.#route.settings.previouslyUnscoped) operation.unscoped = identityUnder(undefined)
    return operation
  }

  /** Stands in for `reply.send`. */
  #onSendCall (payload: unknown): FastifyReply {
    this.#isAnswering = true
    if (this.run === null) this.#send(payload)
    else this.run.onSendCall(payload)
    return this.#reply
  }

  onSend (payload: unknown, done: Done): void {
    const own = this.#ownAnswer
    this.#ownAnswer = null
    if (own !== null) done(null, own.body)
    else if (this.run !== null) this.run.onSend(payload, done)
    else done(null, payload)
  }

  onError (error: unknown): void {
    // If a later hook fails on a replay, the error that follows must not be marked as a replay.
    if (this.run === null) this.#reply.removeHeader(this.#route.settings.replayHeader)
    else this.run.onError(error)
  }

  // The rest sends the plugin's own answers: replays and problems.

  /** Sets the reply's status and headers for a decision, and returns the answer whose body is to follow. */
  #present (decision: Decision, operation: Operation): Answer {
    const { replayHeader, errorResponse } = this.#route.settings
    const problemFor = this.#key === '' ? keylessProblem : refusalProblem
    const answer = decision.kind === 'replay'
      ? decision.answer
      : answerFor(problemFor(decision.reason), this.#request, errorResponse)
    applyHead(this.#reply, answer)
    if (decision.kind === 'replay') this.#reply.header(replayHeader, 'true')
    const isOtherCaller = decision.kind === 'refuse' && decision.reason === 'otherCaller'
    operation.reportDecision(decision, answer.statusCode, isOtherCaller ? this.#identity.otherCallerNote : undefined)
    return answer
  }

  #fail (error: unknown, done: Done): void {
    // Fastify takes a falsy error for no error, and would run the handler.
    if (!error) return done(new Misuse(`an option's function threw ${String(error)}`))
    if (!(error instanceof NotCanonical)) return done(error as Error)
    const problem = fingerprintProblem(error)
    if (!error.clientsFault) this.#request.log.error(problem.detail)
    this.#refuse(problem)
  }

  #refuse (problem: Problem): void {
    if (this.isAnswered) return
    const answer = answerFor(problem, this.#request, this.#route.settings.errorResponse)
    applyHead(this.#reply, answer)
    this.#sendOwn(answer)
  }

  // The body is put in at `onSend`, so that it passes no error handler, serializer or guess at its content type.
  #sendOwn (answer: Answer): void {
    this.#ownAnswer = answer
    this.#reply.send()
  }
}
