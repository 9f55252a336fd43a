import { PassThrough, pipeline } from 'node:stream'
import type { FastifyReply } from 'fastify'
import { type Answer, encodeWithinLimit, type UncheckedAnswer, UNKEPT_ANSWER } from '../core/answer.js'
import type { Attempt } from '../core/attempt.js'
import { AttemptContext } from '../core/context.js'
import { type ObservedAnswer, type Outcome, outcomeAfter, outcomeOf, replacementFor } from '../core/outcome.js'
import type { Decision } from '../core/record.js'
import { HandlerPromise } from './handler-promise.js'
import { type AnyStream, deferErrors, isEventStream, isResponse, isStream, readUpTo, unwrapResponse } from './payload.js'
import { forbidRawAnswers, isClosed, onRawAnswer } from './raw-reply.js'
import { headOf, type HeaderSnapshot, restoreHeaders } from './reply-headers.js'
import type { Done, Handler } from './route-contexts.js'

/**
 * How far the first answer has come.
 * - `open`: nothing has answered yet.
 * - `sending`: `reply.send` has been called, and the answer is in serializers or error handlers.
 * - `held`: it has reached `onSend`, and waits for the store.
 * - `passed`: it has gone on to the other hooks, or went to the raw response.
 */
type Stage = 'open' | 'sending' | 'held' | 'passed'

type Settle = (result: unknown) => void

/** Runs a handler that owns its key, reports to the attempt how it ended, and holds its answer until that is stored. */
export class HandlerRun {
  readonly #attempt: Attempt
  readonly #reply: FastifyReply
  readonly #send: (payload: unknown) => void
  readonly #then: FastifyReply['then']
  readonly #present: (decision: Decision) => Answer
  readonly #isInterruptible: boolean
  readonly #handler = new HandlerPromise()
  readonly #headersBefore: HeaderSnapshot
  #context: AttemptContext | null = null
  #stage: Stage = 'open'
  #sentStatusCode: number | null = null
  #thrown: ObservedAnswer['thrown'] = null
  #errorTimer: NodeJS.Timeout | undefined
  /** On a transactional route, whether a status below 300 may be written to the client. */
  #mayClaimSuccess = false

  /** `send` is Fastify's own. `present` prepares the reply for an answer that replaces the handler's. */
  constructor (
    attempt: Attempt,
    reply: FastifyReply,
    isInterruptible: boolean,
    send: (payload: unknown) => void,
    present: (decision: Decision) => Answer
  ) {
    this.#attempt = attempt
    this.#reply = reply
    this.#send = send
    this.#then = reply.then
    this.#present = present
    this.#isInterruptible = isInterruptible
    this.#headersBefore = reply.getHeaders()
    reply.then = this.#onThenCall.bind(this)
    if (attempt.operation.policy.transactional) {
      const isAllowed = (statusCode: number): boolean =>
        this.#mayClaimSuccess || (this.#stage !== 'open' && statusCode >= 300)
      forbidRawAnswers(reply, isAllowed, () => this.#endRaw(500))
    }
  }

  get context (): AttemptContext {
    return (this.#context ??= new AttemptContext(this.#attempt))
  }

  /** Calls the handler, and notes how it ends before Fastify acts on that. */
  call (handler: Handler): unknown {
    let result: unknown
    try {
      result = handler(this.#reply.request, this.#reply)
    } catch (error) {
      this.#onThrow(error)
      throw error
    }
    // No timer can have fired during the call, so an answer by now is the handler's own.
    if (this.#isAnswered) this.#handler.mayBeInterrupted = false
    if (result === this.#reply || typeof (result as Partial<Promise<unknown>> | null)?.then !== 'function') {
      this.#onReturn(result === this.#reply ? undefined : result, true)
      return result
    }
    return {
      then: (fulfilled: Settle, rejected: Settle) => Promise.resolve(result).then(value => {
        this.#onReturn(value, this.#handler.isReplyAwaited)
        this.#passToFastify(fulfilled, value)
      }, (error: unknown) => {
        this.#onThrow(error)
        this.#passToFastify(rejected, error)
      })
    }
  }

  /** `mayAnswerLater` is true for a handler that leaves its answer to a callback. */
  #onReturn (value: unknown, mayAnswerLater: boolean): void {
    const reply = this.#reply
    this.#handler.onReturn(value === reply.raw ? undefined : value, this.#isAnswered)
    if (this.#stage !== 'open') return
    if (this.#isAnswered || (mayAnswerLater && value === undefined)) return this.#watchRaw()
    if (value !== undefined) return
    // A closed HTTP/2 stream keeps no trace of a raw answer, so there may have been one.
    if (reply.request.raw.httpVersionMajor === 2 && isClosed(reply)) this.#endRaw(reply.statusCode)
    // Fastify would send this empty answer itself, but not to a client that has left.
    else reply.send()
  }

  /**
   * Fastify sends whatever a handler ends with. While an error is being handled, that would be taken for the error
   * handler's answer, so it is passed on only after the reply has gone out.
   */
  #passToFastify (settle: Settle, result: unknown): void {
    if (this.#stage === 'open' || !this.#expectsErrorAnswer) return settle(result)
    this.#then.call(this.#reply, () => settle(result), () => settle(result))
  }

  /**
   * Stands in for `reply.send`, and drops every answer after the first. Fastify would do that itself, but it counts an
   * answer as sent only once it is written, which here is after the store has taken it.
   */
  onSendCall (payload: unknown): void {
    const isError = payload instanceof Error
    const isTimeout = isError && (payload as { code?: string }).code === 'FST_ERR_HANDLER_TIMEOUT'
    // When its own timeout fires, Fastify discards any answer that is on its way, so the timeout's must get through.
    if (isTimeout && this.#stage === 'held') this.#stage = 'passed'

    if (this.#stage === 'open' && !this.#reply.sent) return this.#sendFirst(payload, isError)
    try {
      if (isTimeout || this.#expectsErrorAnswer) return this.#send(payload)
    } catch (error) {
      // Fastify throws this while `onError` hooks run, and from a callback that would end the process.
      if (Object(error).code !== 'FST_ERR_SEND_INSIDE_ONERR') throw error
    }
    // After an async error handler, Fastify calls `send` with nothing if the answer is not yet written. That call is
    // not the handler's.
    const isFromFastify = payload === undefined && this.#thrown !== null
    if (this.#handler.isPending && !isError && !isFromFastify) this.#handler.afterAnswer = 'answered'
    if (payload === undefined) return
    this.#reply.log.warn({ err: isError ? payload : undefined }, 'Reply was already sent, so a second answer was dropped')
  }

  #sendFirst (payload: unknown, isError: boolean): void {
    this.#stage = 'sending'
    this.#handler.onFirstSend(this.#isInterruptible, this.#attempt.operation.policy)
    if (!isError && this.#thrown === null) this.#sentStatusCode ??= this.#reply.statusCode
    try {
      this.#send(payload)
    } catch (error) {
      // A serializer threw, so an error has yet to be sent in this answer's place.
      this.#stage = 'open'
      throw error
    }
  }

  /** The first `onSend` hook. It calls `done` once the attempt has ended. */
  onSend (payload: unknown, done: Done): void {
    clearTimeout(this.#errorTimer)
    if (this.#stage === 'passed') return done(null, payload)
    if (this.#stage === 'held') return
    this.#stage = 'held'
    this.#holdAnswer(payload, done).catch(async (error: Error) => {
      // If the answer is still held, it could not be read. Otherwise Fastify could not write it.
      if (this.#stage === 'held') await this.#end(this.#thrown === null ? 'lostAnswer' : 'failure', 500)
      this.#stage = 'passed'
      done(error)
    })
  }

  /** Works out the outcome, ends the attempt, and then passes on the handler's answer or its replacement. */
  async #holdAnswer (given: unknown, done: Done): Promise<void> {
    const attempt = this.#attempt
    const { policy } = attempt.operation
    let payload = typeof given === 'string' ? given : this.#unwrap(given)
    // The reply is read before any wait, because a handler that is still running can change it.
    const { statusCode } = this.#reply
    const observed = this.#observe(statusCode)
    let outcome = outcomeOf(observed, attempt.operation)
    let answer: string | undefined

    if (outcome !== 'lostAnswer' && attempt.stores(outcome)) {
      const head = headOf(this.#reply, this.#headersBefore)
      if (isStream(payload)) {
        if (isEventStream(head.contentType) && !policy.transactional) return this.#sendEvents(payload, head, outcome, done)
        payload = await readUpTo(payload, policy.maxResponseBytes, attempt.signal)
      }
      answer = this.#encode(head, payload)
    }
    if (policy.transactional && outcome === 'answer') {
      // A handler that feeds a long stream cannot end before the stream has been read.
      if (this.#handler.isPending && !isStream(payload)) await this.#awaitWrites(statusCode)
      outcome = outcomeAfter(outcome, this.#handler.afterAnswer, statusCode)
    }

    const replacement = attempt.stores(outcome) ? null : replacementFor(observed, policy, attempt)
    const decision = await this.#end(outcome, statusCode, answer) ?? replacement
    this.#mayClaimSuccess = outcome === 'answer' || decision !== null || attempt.wasReleased

    const isSuperseded = this.#stage !== 'held'
    this.#stage = 'passed'
    if (decision !== null || isSuperseded) (payload as { destroy?: () => void } | null)?.destroy?.()
    if (this.#reply.sent) return
    // Fastify's timeout has taken the reply over, so its status and headers must be left alone.
    if (isSuperseded) return done(null, payload)
    if (decision === null) this.#reply.code(statusCode)
    else restoreHeaders(this.#reply, this.#headersBefore)
    done(null, decision === null ? payload : this.#present(decision).body ?? null)
  }

  #observe (statusCode: number): ObservedAnswer {
    const { validationError } = this.#reply.request
    return { statusCode, sentStatusCode: this.#sentStatusCode, thrown: this.#thrown, validationError }
  }

  #encode (answer: UncheckedAnswer, payload: unknown): string {
    const { operation } = this.#attempt
    // No retry can ask for the answer to a request without a key.
    if (operation.key === '') return UNKEPT_ANSWER
    answer.body = payload ?? undefined
    return encodeWithinLimit(answer, operation)
  }

  #end (outcome: Outcome, statusCode: number, answer?: string): Promise<Decision | null> {
    const attempt = this.#attempt
    return attempt.stores(outcome) ? attempt.end(outcome, statusCode, answer) : this.#leave(outcome, statusCode)
  }

  get #isAnswered (): boolean {
    return this.#stage !== 'open' || this.#reply.sent || this.#reply.raw.headersSent
  }

  // An ordinary request ends above. The rest is for failures, streams, and handlers that go on after their answer.

  #onThrow (error: unknown): void {
    const { sent, raw } = this.#reply
    this.#handler.onThrow(error, this.#isAnswered)
    if (this.#stage !== 'open') return
    if (sent) this.#endRaw(raw.headersSent ? raw.statusCode : 500)
    else this.#thrown = { error }
  }

  onError (error: unknown): void {
    this.#thrown = { error }
    if (this.#stage !== 'sending') return
    // An error handler may write to the raw response. If the client has left, Fastify may never send its answer at all.
    this.#errorTimer ??= setTimeout(() => this.#endRaw(500), this.#attempt.operation.policy.leaseMs)
    this.#watchRaw()
  }

  get #expectsErrorAnswer (): boolean {
    return this.#thrown !== null && this.#stage !== 'held' && !this.#reply.sent
  }

  /** Frees or abandons the key once the handler has ended. The client does not wait for a handler that works on. */
  async #leave (outcome: Outcome, statusCode: number): Promise<Decision | null> {
    const handler = this.#handler
    await Promise.all([this.#attempt.rollBack(), handler.isPending && handler.unblock()])
    const isAtWork = handler.isPending
    const ended = (async () => {
      while (handler.isPending) await handler.nextChange()
      // Setting a success status is one way in which a handler gives an empty answer.
      const hasSetSuccess = isAtWork && statusCode >= 400 && this.#reply.statusCode < 400
      const afterAnswer = hasSetSuccess && handler.afterAnswer !== 'threw' ? 'answered' : handler.afterAnswer
      return this.#attempt.end(outcomeAfter(outcome, afterAnswer, statusCode), statusCode)
    })()
    return isAtWork ? null : await ended
  }

  #unwrap (given: unknown): unknown {
    if (!isResponse(given)) return deferErrors(given)
    const body = unwrapResponse(given, this.#reply)
    if (this.#thrown === null) this.#sentStatusCode = given.status
    return body
  }

  /**
   * Sends an event stream as it comes. The client's copy ends only after the answer is stored. The source is read on
   * if the client leaves, so that a retry gets all of it.
   */
  #sendEvents (source: AnyStream, head: Answer, outcome: Outcome, done: Done): void {
    const { signal, operation } = this.#attempt
    const copy = deferErrors(new PassThrough())
    // Fastify never reads the copy if a later hook fails or replaces it.
    this.#reply.raw.once('close', () => copy.destroy())
    this.#stage = 'passed'

    readUpTo(source, operation.policy.maxResponseBytes, signal, chunk => copy.write(chunk)).then(async body => {
      // If another attempt has the key, these events are not its answer. A broken connection makes the client retry.
      if (await this.#end(outcome, head.statusCode, this.#encode(head, body)) !== null) copy.destroy()
      if (Buffer.isBuffer(body)) copy.end()
      else if (copy.destroyed) body.destroy()
      else pipeline(body, copy, () => {})
    }, async (error: Error) => {
      await this.#end(this.#thrown === null ? 'lostAnswer' : 'failure', 500)
      copy.destroy(error)
    })
    done(null, copy)
  }

  /** Stands in for `reply.then`, so that a handler which awaits the reply can be unblocked. */
  #onThenCall (fulfilled: () => void, rejected: (error: Error) => void): void {
    if (this.#stage === 'open') this.#watchRaw()
    this.#then.call(this.#reply, this.#handler.onAwait(fulfilled, this.#isAnswered), rejected)
  }

  /** A handler may send its answer and then write or throw, so the commit waits until it ends or awaits the reply. */
  async #awaitWrites (statusCode: number): Promise<void> {
    const handler = this.#handler
    // A timeout hook may await the reply too. For a status that such a hook might send, only the handler's end counts.
    const needsEnd = handler.mayBeInterrupted && (statusCode === 202 || statusCode >= 400)
    this.#attempt.onLost = handler.wake.bind(handler)
    while (handler.isPending && !this.#attempt.hasLostLease) {
      if (!handler.isReplyAwaited) await handler.nextChange()
      else if (needsEnd) await handler.unblock()
      else return
    }
  }

  #watchRaw (): void {
    onRawAnswer(this.#reply, () => this.#endRaw(this.#reply.raw.statusCode))
  }

  /** The answer will not reach `onSend`, usually because it went to the raw response. */
  #endRaw (statusCode: number): void {
    if (this.#stage === 'held' || this.#stage === 'passed') return
    clearTimeout(this.#errorTimer)
    this.#stage = 'passed'
    const outcome = outcomeOf(this.#observe(statusCode), this.#attempt.operation)
    // If the handler answered as well, the raw answer was a timeout's, and the handler may have changed its status.
    if (this.#handler.mayBeInterrupted && this.#handler.afterAnswer === 'answered') this.#end('lateSuccess', statusCode)
    else this.#end(outcome === 'answer' ? 'lostAnswer' : outcome, statusCode)
  }
}
