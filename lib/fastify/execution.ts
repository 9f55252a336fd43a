import type { FastifyReply } from 'fastify'
import { type Answer, encodeAnswer, UNKEPT_ANSWER } from '../core/answer.js'
import type { Attempt, Ending } from '../core/attempt.js'
import { Misuse, StoreError } from '../core/errors.js'
import { refuse } from '../core/record.js'
import type { Exchange } from './exchange.js'
import { type HandlerListener, HandlerWatch } from './handler-watch.js'
import { fitsIn, hold, isResponse, isStream, readUpTo, unwrapResponse } from './payload.js'
import { beforeHead } from './raw-reply.js'
import { answerOf, type HeaderSnapshot, restoreHeaders } from './reply-headers.js'
import { RequestContext } from './request-context.js'
import type { Done, Handler } from './route-contexts.js'
import type { IdempotencyContext } from './types.js'

// What hooks that time a request out answer with.
const TIMEOUT_STATUSES = new Set([408, 503, 504])

/**
 * - `open`: no answer has reached `onSend`.
 * - `holding`: the answer waits for the store.
 * - `lingering`: a failure was sent, but the handler may still be at work, so the key is kept.
 */
type Stage = 'open' | 'holding' | 'lingering' | 'ended'

/** One run of a handler that owns its key: turns what the handler does into the attempt's end. */
export class Execution implements HandlerListener {
  readonly watch: HandlerWatch
  readonly #exchange: Exchange
  readonly #reply: FastifyReply
  readonly #attempt: Attempt
  readonly #headersBefore: HeaderSnapshot
  #context: IdempotencyContext | null = null
  #stage: Stage = 'open'
  #error: unknown
  #holdsTimeout = false
  #mayBeTimeout = false
  /** The answer was not stored, so any writes through `tx` are gone. */
  #failed = false

  constructor (exchange: Exchange, attempt: Attempt) {
    this.#exchange = exchange
    this.#reply = exchange.reply
    this.#attempt = attempt
    this.#headersBefore = exchange.reply.getHeaders()
    this.watch = new HandlerWatch(this, exchange.reply)
    if (exchange.policy.transactional) this.#forbidUncommittedAnswers()
  }

  get context (): IdempotencyContext {
    return (this.#context ??= new RequestContext(this.#exchange.key, this.#attempt, this.#exchange.policy.transactional))
  }

  get isHolding (): boolean {
    return this.#stage === 'holding' && !this.#isSuperseded
  }

  /** `handlerTimeout` fired while an answer was held, so Fastify will send the timeout's instead. */
  get #isSuperseded (): boolean {
    return this.watch.timedOut && !this.#holdsTimeout
  }

  run (handler: Handler): unknown {
    return this.watch.run(handler, this.#exchange.request)
  }

  onError (error: unknown): void {
    this.watch.errored = true
    this.#error = error
  }

  onSend (payload: unknown, done: Done): void {
    if (this.#stage !== 'open') {
      if (!this.isHolding) done(null, payload)
      return
    }
    this.#stage = 'holding'
    this.#holdsTimeout = this.watch.timedOut
    // A hook may have kept a `send` from before the watch began.
    this.watch.hasSent = true
    this.#conclude(payload, done).catch(async (error: Error) => {
      // Still holding: the answer could not be read. Otherwise Fastify could not write it.
      if (this.#stage === 'holding') await (this.watch.errored ? this.#attempt.release() : this.#endWithoutAnswer())
      if (this.#stage === 'holding') this.#stage = 'ended'
      done(error)
    })
  }

  onLateEnd (): void {
    if (this.#stage !== 'lingering') return
    this.#stage = 'ended'
    this.#endAsHandlerDid()
  }

  onBypass (): void {
    if (this.#stage !== 'open') return
    this.#stage = 'ended'
    const { headersSent, statusCode } = this.#reply.raw
    if (headersSent ? this.#stores(statusCode) : !this.watch.threw) this.#endWithoutAnswer()
    else if (TIMEOUT_STATUSES.has(statusCode) && this.#exchange.route.hasEarlierHooks && !this.watch.threw) this.#attempt.abandon()
    else this.#attempt.release()
  }

  async #conclude (given: unknown, done: Done): Promise<void> {
    const reply = this.#reply
    const { watch } = this
    const { transactional, maxResponseBytes } = this.#exchange.policy
    let payload = typeof given !== 'string' && isResponse(given) ? unwrapResponse(given, reply) : given
    const { statusCode } = reply
    const { errored } = watch
    // An error handler that sets no status leaves a 200, or whatever the handler had set.
    const hidesError = errored && statusCode < 400 && (watch.threw || transactional)
    let ending: Ending = null
    if (typeof payload !== 'string') hold(payload)

    if (errored && watch.answeredWith !== null && this.#stores(watch.answeredWith)) {
      // The handler succeeded, and its answer then failed to serialize.
      await this.#endWithoutAnswer()
    } else if (watch.timedOut || this.#error instanceof StoreError || (hidesError && transactional) || !this.#stores(hidesError ? 500 : statusCode)) {
      await this.#endAsFailure(statusCode)
      if (this.#error instanceof StoreError) ending = refuse('storeUnavailable')
    } else {
      // Taken before any wait, while the reply is as the handler sent it.
      const answer = answerOf(reply, this.#headersBefore, undefined)
      if (typeof payload !== 'string' && isStream(payload)) payload = await readUpTo(payload, maxResponseBytes, this.#attempt.signal)
      const encoded = this.#encode(answer, payload)
      // A handler may send, and then write or throw. One that feeds a stream cannot end before it is read.
      if (transactional && !errored && watch.state === 'running' && !isStream(payload)) await watch.idle(this.#attempt.signal)

      if (!errored && !(transactional && watch.lateEnd === 'failed')) ending = await this.#attempt.complete(encoded, statusCode < 400)
      else if (errored || statusCode >= 400) ending = await this.#attempt.completeWithoutWrites(encoded)
      else await this.#endWithoutAnswer()
    }
    // An error handler's redirect is no claim of success.
    if (transactional && this.#failed && statusCode < (errored ? 300 : 400)) ending ??= refuse('commitFailed')

    if (this.#stage === 'holding') this.#stage = 'ended'
    if (ending !== null || this.#isSuperseded) (payload as { destroy?: () => void } | null)?.destroy?.()
    if (reply.sent || this.#isSuperseded) return
    if (ending === null) {
      reply.code(statusCode)
      return done(null, payload)
    }
    restoreHeaders(reply, this.#headersBefore)
    done(null, this.#exchange.present(ending).body ?? null)
  }

  #stores (statusCode: number): boolean {
    const { policy, request } = this.#exchange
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

  #encode (answer: Answer, payload: unknown): string {
    if (payload === undefined || payload === null) return encodeAnswer(answer)
    if ((typeof payload === 'string' || Buffer.isBuffer(payload)) && fitsIn(payload, this.#exchange.policy.maxResponseBytes)) {
      answer.body = payload
      return encodeAnswer(answer)
    }
    this.#reply.log.warn('the answer is over maxResponseBytes, or is not text or bytes, so retries will get 410')
    return UNKEPT_ANSWER
  }

  /** The handler succeeded, and there is no answer to keep. Uncommitted writes can still be taken back. */
  #endWithoutAnswer (): Promise<unknown> {
    this.#failed = true
    return this.#exchange.policy.transactional ? this.#attempt.release() : this.#attempt.complete(UNKEPT_ANSWER, true)
  }

  /** Releases the key if the handler is known to have ended. A timeout says nothing about that. */
  async #endAsFailure (statusCode: number): Promise<unknown> {
    const { watch } = this
    this.#failed = true
    const isDetached = watch.state === 'detached'
    const outlived = await watch.outlivesFailure()
    // A callback has no other way to fail than to send an error.
    const looksLikeTimeout = TIMEOUT_STATUSES.has(statusCode) || (watch.errored && !isDetached && !watch.threw)
    this.#mayBeTimeout = watch.timedOut || (looksLikeTimeout && !watch.answeredItself && this.#exchange.route.hasEarlierHooks)

    // A success shows that somebody else answered, just as the handler ended.
    const wentOn = outlived || watch.timedOut || (this.#mayBeTimeout && (isDetached || watch.lateEnd === 'succeeded'))
    if (!wentOn || watch.threw) return this.#attempt.release()
    await this.#attempt.rollBack()
    if (watch.lateEnd !== null || watch.state === 'over') return this.#endAsHandlerDid()
    this.#stage = 'lingering'
    return undefined
  }

  #endAsHandlerDid (): Promise<unknown> {
    const { lateEnd } = this.watch
    if (lateEnd === 'succeeded') return this.#endWithoutAnswer()
    const isUnknown = lateEnd === 'silent' && this.#mayBeTimeout && !this.#exchange.policy.transactional
    return isUnknown ? this.#attempt.abandon() : this.#attempt.release()
  }

  // A raw answer would reach the client before the commit, and a late handler could change a failure's status.
  #forbidUncommittedAnswers (): void {
    const reply = this.#reply
    const refusal = (): Error => new Misuse('a transactional route must answer once, through reply.send or a returned value, not reply.raw or reply.hijack')
    reply.hijack = () => { throw refusal() }

    beforeHead(reply, statusCode => {
      const isSettled = this.#stage === 'ended' && !this.#failed
      if (isSettled || (this.#stage !== 'open' && statusCode >= 300)) return
      // This may run in a callback, where a throw would end the process.
      reply.log.error({ err: refusal() }, 'the connection was closed, because the transaction had not committed')
      reply.raw.destroy()
      if (this.#stage !== 'open') return
      this.#stage = 'ended'
      this.#endWithoutAnswer()
    })
  }
}
