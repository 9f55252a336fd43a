import type { FastifyReply } from 'fastify'
import { UNKEPT_ANSWER } from '../core/answer.js'
import type { Attempt, Ending } from '../core/attempt.js'
import { Misuse, StoreError } from '../core/errors.js'
import { refuse } from '../core/record.js'
import type { Exchange } from './exchange.js'
import { type HandlerListener, HandlerWatch } from './handler-watch.js'
import { hold, isResponse, isStream, readUpTo, unwrapResponse } from './payload.js'
import { beforeHead } from './raw-reply.js'
import { headOf, type HeaderSnapshot, restoreHeaders } from './reply-headers.js'
import { RequestContext } from './request-context.js'
import type { Done, Handler } from './route-contexts.js'
import { isStored, storedForm } from './storing.js'
import type { IdempotencyContext } from './types.js'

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
  /** The answer was not stored, so any writes through `tx` are gone. */
  #isUnstored = false

  constructor (exchange: Exchange, attempt: Attempt) {
    this.#exchange = exchange
    this.#reply = exchange.reply
    this.#attempt = attempt
    this.#headersBefore = exchange.reply.getHeaders()
    this.watch = new HandlerWatch(this, exchange.reply, exchange.route.isInterruptible)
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
    this.watch.hasSent = true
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
      if (this.#stage === 'holding') await (this.watch.errored ? this.#endAsFailure() : this.#endWithoutAnswer())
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
    if (headersSent ? isStored(this.#exchange, statusCode) : !this.watch.failed) this.#endWithoutAnswer()
    else this.#endAsFailure()
  }

  async #conclude (given: unknown, done: Done): Promise<void> {
    const { transactional, maxResponseBytes } = this.#exchange.policy
    let payload = typeof given === 'string' ? given : this.#take(given)
    // Read before any wait, while the reply is as it was sent.
    const { statusCode } = this.#reply
    const { errored } = this.watch
    let ending: Ending = null

    if (this.#isSpoiledSuccess(statusCode)) {
      await this.#endWithoutAnswer()
    } else if (this.#isFailure(statusCode)) {
      await this.#endAsFailure()
      if (this.#error instanceof StoreError) ending = refuse('storeUnavailable')
    } else {
      const head = headOf(this.#reply, this.#headersBefore)
      if (isStream(payload)) payload = await readUpTo(payload, maxResponseBytes, this.#attempt.signal)
      const answer = storedForm(this.#exchange, head, payload)
      if (!transactional) ending = await this.#attempt.complete(answer, statusCode < 400)
      else if (errored) ending = await this.#attempt.completeWithoutWrites(answer)
      else ending = await this.#commit(answer, statusCode < 400, isStream(payload))
    }

    // An error handler's redirect is no claim of success.
    const claimsSuccess = statusCode < (errored ? 300 : 400)
    if (transactional && this.#isUnstored && claimsSuccess) ending ??= refuse('commitFailed')
    this.#deliver(ending, statusCode, payload, done)
  }

  #take (given: unknown): unknown {
    if (!isResponse(given)) return hold(given)
    const body = unwrapResponse(given, this.#reply)
    if (!this.watch.errored) this.watch.answeredWith = given.status
    return body
  }

  /** The handler succeeded, and then its answer failed to serialize, or other code gave it a failure's status. */
  #isSpoiledSuccess (statusCode: number): boolean {
    const { answeredItself, answeredWith, errored } = this.watch
    if (!answeredItself || answeredWith === null) return false
    const isSpoiled = errored || (statusCode !== answeredWith && !isStored(this.#exchange, statusCode))
    return isSpoiled && isStored(this.#exchange, answeredWith)
  }

  #isFailure (statusCode: number): boolean {
    const { timedOut, errored, failed, answeredItself, answeredWith } = this.watch
    if (timedOut || this.#error instanceof StoreError) return true
    // A handler that is still at work may have put its own status on somebody else's answer.
    if (!answeredItself && answeredWith !== null && !isStored(this.#exchange, answeredWith)) return true
    // An error handler that sets no status leaves a 200, or whatever the handler had set.
    const hidesError = errored && statusCode < 400
    if (hidesError && this.#exchange.policy.transactional) return true
    return !isStored(this.#exchange, hidesError && (failed || !answeredItself) ? 500 : statusCode)
  }

  /** Commits the handler's writes with the answer, if they are all there and the answer is true of them. */
  async #commit (answer: string, isSuccess: boolean, isStreaming: boolean): Promise<Ending> {
    const { watch } = this
    if (!watch.answeredItself) await watch.letEnd()
    // A handler may send, and then write or throw. One that feeds a stream cannot end before it is read.
    else if (watch.state === 'running' && !isStreaming) await watch.idle(this.#attempt.signal)

    const mayCommit = watch.answeredItself || (isSuccess && watch.state === 'over')
    if (mayCommit && !watch.failed) return await this.#attempt.complete(answer, isSuccess)
    if (!isSuccess) return await this.#attempt.completeWithoutWrites(answer)
    await this.#endAsFailure()
    return null
  }

  #deliver (ending: Ending, statusCode: number, payload: unknown, done: Done): void {
    const reply = this.#reply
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

  /** The handler succeeded, and there is no answer to keep. Uncommitted writes can still be taken back. */
  #endWithoutAnswer (): Promise<unknown> {
    this.#isUnstored = true
    return this.#exchange.policy.transactional ? this.#attempt.release() : this.#attempt.complete(UNKEPT_ANSWER, true)
  }

  /** Releases the key if the handler itself has failed and stopped. Otherwise keeps it until the handler ends. */
  async #endAsFailure (): Promise<unknown> {
    const { watch } = this
    this.#isUnstored = true
    // After a failure on the raw response too, whatever the handler sends is late.
    watch.hasSent = true
    if (watch.answeredItself) {
      await watch.letEnd()
      if (watch.state !== 'running') return this.#attempt.release()
    }
    await this.#attempt.rollBack()
    if (watch.hasEnded) return this.#endAsHandlerDid()
    this.#stage = 'lingering'
    return undefined
  }

  #endAsHandlerDid (): Promise<unknown> {
    const { succeededLate, failed, answeredItself } = this.watch
    if (succeededLate) return this.#endWithoutAnswer()
    const hadNoEffect = failed || answeredItself || this.#exchange.policy.transactional
    return hadNoEffect ? this.#attempt.release() : this.#attempt.abandon()
  }

  // A raw answer would reach the client before the commit, and a late handler could change a failure's status.
  #forbidUncommittedAnswers (): void {
    const reply = this.#reply
    const refusal = (): Error => new Misuse('a transactional route must answer once, through reply.send or a returned value, not reply.raw or reply.hijack')
    reply.hijack = () => { throw refusal() }

    beforeHead(reply, statusCode => {
      const isSettled = this.#stage === 'ended' && !this.#isUnstored
      if (isSettled || (this.#stage !== 'open' && statusCode >= 300)) return
      // This may run in a callback, where a throw would end the process.
      reply.log.error({ err: refusal() }, 'the connection was closed, because the transaction had not committed')
      reply.raw.destroy()
      if (this.#stage !== 'open') return
      this.#stage = 'ended'
      this.#endAsFailure()
    })
  }
}
