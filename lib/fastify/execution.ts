import { setImmediate as nextTurn } from 'node:timers/promises'
import type { FastifyReply } from 'fastify'
import { type Answer, encodeAnswer, UNKEPT_ANSWER } from '../core/answer.js'
import type { Attempt, Ending } from '../core/attempt.js'
import { Misuse, StoreError } from '../core/errors.js'
import { refuse } from '../core/record.js'
import type { Exchange } from './exchange.js'
import { type HandlerListener, HandlerWatch } from './handler-watch.js'
import { fitsIn, isResponse, isStream, readUpTo, unwrapResponse } from './payload.js'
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
  #lateEnd: 'succeeded' | 'failed' | 'silent' | null = null
  #mayBeTimeout = false

  constructor (exchange: Exchange, attempt: Attempt) {
    this.#exchange = exchange
    this.#reply = exchange.reply
    this.#attempt = attempt
    this.#headersBefore = exchange.reply.getHeaders()
    this.watch = new HandlerWatch(this, exchange.reply)
    if (exchange.policy.transactional) this.#forbidRawAnswers()
  }

  get context (): IdempotencyContext {
    return (this.#context ??= new RequestContext(this.#exchange.key, this.#attempt, this.#exchange.policy.transactional))
  }

  get isHolding (): boolean {
    return this.#stage === 'holding'
  }

  run (handler: Handler): unknown {
    return this.watch.run(handler, this.#exchange.request)
  }

  onError (error: unknown): void {
    this.watch.errored = true
    this.#error = error
  }

  onSend (payload: unknown, done: Done): void {
    if (this.#stage !== 'open') return done(null, payload)
    this.#stage = 'holding'
    this.#conclude(payload, done).catch((error: Error) => {
      if (this.#stage === 'holding') this.#stage = 'ended'
      done(error)
    })
  }

  onLateEnd (end: 'succeeded' | 'failed' | 'silent'): void {
    this.#lateEnd ??= end
    if (this.#stage === 'lingering') this.#endLate()
  }

  onBypass (): void {
    if (this.#stage !== 'open') return
    this.#stage = 'ended'
    const { headersSent, statusCode } = this.#reply.raw
    if (headersSent ? this.#stores(statusCode) : !this.watch.threw) this.#endWithoutAnswer()
    else this.#attempt.release()
  }

  async #conclude (given: unknown, done: Done): Promise<void> {
    const reply = this.#reply
    const { watch } = this
    let payload = typeof given !== 'string' && isResponse(given) ? unwrapResponse(given, reply) : given
    const { statusCode } = reply
    let ending: Ending = null

    if (watch.errored && watch.answeredWith !== null && this.#stores(watch.answeredWith)) {
      // The handler succeeded, and its answer then failed to serialize.
      await this.#endWithoutAnswer()
    } else if (watch.timedOut || this.#error instanceof StoreError || !this.#stores(statusCode)) {
      await this.#endAsFailure(statusCode)
      if (this.#error instanceof StoreError) ending = refuse('storeUnavailable')
    } else {
      // Taken before any wait, while the reply is as the handler sent it.
      const answer = answerOf(reply, this.#headersBefore, undefined)
      if (typeof payload !== 'string' && isStream(payload)) payload = await this.#buffer(payload)
      const encoded = this.#encode(answer, payload)
      ending = await (watch.errored ? this.#attempt.completeWithoutWrites(encoded) : this.#attempt.complete(encoded, statusCode < 400))
    }

    if (this.#stage === 'holding') this.#stage = 'ended'
    // The timeout's own answer has replaced this one.
    if (reply.sent) return
    if (ending === null) {
      reply.code(statusCode)
      return done(null, payload)
    }
    if (isStream(payload)) (payload as { destroy?: () => void }).destroy?.()
    restoreHeaders(reply, this.#headersBefore)
    done(null, this.#exchange.present(ending).body ?? null)
  }

  #stores (statusCode: number): boolean {
    const { policy, request } = this.#exchange
    // With `attachValidation` the handler does the refusing, and that too leaves the key unused.
    if (request.validationError !== undefined && statusCode >= 400) return false
    try {
      return policy.shouldStore(statusCode)
    } catch (err) {
      request.log.error({ err }, 'shouldStore threw, so the answer was stored')
      return true
    }
  }

  async #buffer (stream: NodeJS.ReadableStream | ReadableStream): Promise<unknown> {
    try {
      return await readUpTo(stream, this.#exchange.policy.maxResponseBytes, this.#attempt.signal)
    } catch (error) {
      await (this.watch.errored ? this.#attempt.release() : this.#endWithoutAnswer())
      throw error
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
    return this.#exchange.policy.transactional ? this.#attempt.release() : this.#attempt.complete(UNKEPT_ANSWER, true)
  }

  /** Releases the key if the handler is known to have ended. A timeout says nothing about that. */
  async #endAsFailure (statusCode: number): Promise<void> {
    const { watch } = this
    // A handler that sends and then returns is a few microtasks from its end.
    if (watch.state === 'running') await nextTurn()
    const looksLikeTimeout = TIMEOUT_STATUSES.has(statusCode) || (watch.errored && watch.state === 'running')
    this.#mayBeTimeout = watch.timedOut || (looksLikeTimeout && !watch.answeredItself && this.#exchange.route.hasEarlierHooks)

    if (watch.state === 'over' || (watch.state === 'detached' && !this.#mayBeTimeout)) {
      // It returned a value just as somebody else answered for it.
      await (this.#mayBeTimeout && this.#lateEnd === 'succeeded' ? this.#endWithoutAnswer() : this.#attempt.release())
      return
    }
    await this.#attempt.rollBack()
    this.#stage = 'lingering'
    if (this.#lateEnd !== null) this.#endLate()
  }

  #endLate (): void {
    this.#stage = 'ended'
    if (this.#lateEnd === 'succeeded') this.#endWithoutAnswer()
    else if (this.#lateEnd === 'silent' && this.#mayBeTimeout && !this.#exchange.policy.transactional) this.#attempt.abandon()
    else this.#attempt.release()
  }

  // A raw answer would reach the client before the commit.
  #forbidRawAnswers (): void {
    const reply = this.#reply
    const { raw } = reply
    const refusal = (): Error => new Misuse('a transactional route must answer through reply.send or a returned value, not reply.raw or reply.hijack')
    reply.hijack = () => { throw refusal() }

    const writeHead = raw.writeHead as (...args: unknown[]) => typeof raw
    raw.writeHead = (...args: unknown[]) => {
      // This may run in a callback, where a throw would end the process.
      if (this.#stage === 'open') {
        reply.log.error({ err: refusal() }, 'the connection was closed, and the transaction rolled back')
        raw.destroy()
        this.#stage = 'ended'
        this.#attempt.release()
      }
      return writeHead.apply(raw, args)
    }
  }
}
