import { setImmediate as nextTurn } from 'node:timers/promises'
import type { FastifyReply, FastifyRequest } from 'fastify'
import { isClosed, onRawAnswer } from './raw-reply.js'
import type { Handler } from './route-contexts.js'
import { type Actor, standInFor } from './stand-in.js'
import { kExchange } from './state.js'

const ALREADY_ANSWERED = new Set(['ERR_HTTP_HEADERS_SENT', 'ERR_HTTP2_HEADERS_SENT', 'ERR_HTTP2_INVALID_STREAM', 'FST_ERR_SEND_INSIDE_ONERR'])

/**
 * - `running`: it has been called, and its promise, if it has one, is pending.
 * - `detached`: it has left the answer to a callback, so only that answer will say when its work ends.
 * - `over`: it has returned or thrown, or its callback has answered after somebody else.
 */
export type HandlerState = 'running' | 'detached' | 'over'

export interface HandlerListener {
  /** Whether the answer is in the plugin's hands, waiting for the store. */
  readonly isHolding: boolean
  /** `hasEnded` has become true, after an answer. */
  onLateEnd: () => void
  /** The answer went to the raw response, which no hook sees. */
  onBypass: () => void
}

/**
 * Follows one handler, in any style, and keeps Fastify's rule that the first `send` wins. Fastify itself
 * knows of an answer only once it is written, which here is a store call later.
 */
export class HandlerWatch implements Actor {
  state: HandlerState = 'running'
  hasSent = false
  /** The first answer is known to be the handler's, and no timeout's. */
  answeredItself: boolean
  /** The status that the first answer was sent with, if it was no error. */
  answeredWith: number | null = null
  /** It threw, or gave an error after the first answer. */
  failed = false
  /** It gave an answer, and no error, after the first. */
  succeededLate = false
  /** Fastify is handling an error, so the next `send` is the error handler's. */
  errored = false
  /** Fastify's `handlerTimeout` fired. */
  timedOut = false
  readonly #listener: HandlerListener
  readonly #reply: FastifyReply
  readonly #handlersReply: FastifyReply
  readonly #send: FastifyReply['send']
  readonly #then: FastifyReply['then']
  /** Set during a call that the handler makes, or Fastify for it: `late` if an answer came before the call. */
  #acting: 'inTime' | 'late' | null = null
  #wroteRawItself = false
  /** Resumes whatever awaits the reply: the handler, an error handler or a hook. */
  #awaitingReply: Array<() => void> | null = null
  #onIdle: (() => void) | null = null

  constructor (listener: HandlerListener, reply: FastifyReply, isInterruptible: boolean) {
    this.answeredItself = !isInterruptible
    this.#listener = listener
    this.#reply = reply
    this.#handlersReply = isInterruptible ? standInFor(reply, this) : reply
    this.#send = reply.send
    this.#then = reply.then
    reply.send = HandlerWatch.#guardedSend
    reply.then = HandlerWatch.#watchedThen
  }

  /** Nothing that the handler does from now on can change the key's fate. */
  get hasEnded (): boolean {
    return this.state === 'over' || this.succeededLate
  }

  run (handler: Handler, request: FastifyRequest): unknown {
    let result: unknown
    try {
      result = handler(request, this.#handlersReply)
    } catch (error) {
      this.#onThrow(error)
      throw error
    }
    // No timer can have fired during the call.
    this.#wroteRawItself = this.#reply.raw.headersSent
    this.answeredItself ||= this.hasSent

    if (result === undefined || result === this.#handlersReply) {
      this.#onDetach()
      return result
    }
    if (typeof (result as Partial<Promise<unknown>> | null)?.then !== 'function') {
      this.#onReturn(result)
      return result
    }
    // Fastify sends what a handler ends with. After an error, that would pass for the error handler's answer.
    return {
      then: (fulfilled: (value: unknown) => void, rejected: (error: unknown) => void) => Promise.resolve(result).then(value => {
        this.#onReturn(value)
        this.act(fulfilled, value)
      }, (error: unknown) => {
        this.#onThrow(error)
        this.act(rejected, error)
      })
    }
  }

  act<Argument, Result> (call: (argument: Argument) => Result, argument: Argument): Result {
    const outer = this.#acting
    this.#acting = this.hasSent ? 'late' : 'inTime'
    try {
      return call(argument)
    } finally {
      this.#acting = outer
    }
  }

  /** Resolves once the handler has ended or waits for its own answer, or `signal` aborts. */
  async idle (signal: AbortSignal): Promise<void> {
    if (this.state !== 'running' || this.#awaitingReply !== null || signal.aborted) return
    await new Promise<void>(resolve => {
      this.#onIdle = resolve
      signal.addEventListener('abort', () => resolve(), { once: true })
    })
  }

  /** While an answer is held, lets a handler end that has nothing left to do but return, or await the reply. */
  async letEnd (): Promise<void> {
    if (this.state === 'running') await nextTurn()
    if (this.state !== 'running' || this.#awaitingReply === null) return
    for (const resume of this.#awaitingReply) resume()
    await nextTurn()
  }

  static #of (reply: FastifyReply): HandlerWatch {
    return reply.request[kExchange]!.execution!.watch
  }

  static #guardedSend (this: FastifyReply, payload?: unknown): FastifyReply {
    const watch = HandlerWatch.#of(this)
    const isTimeout = watch.#acting === null && payload instanceof Error && (payload as { code?: string }).code === 'FST_ERR_HANDLER_TIMEOUT'
    if (isTimeout) watch.timedOut = true

    if (!watch.hasSent && !this.sent) watch.#sendFirst(payload)
    // Fastify discards whatever answer is on its way when its timeout fires, so that has to get through.
    else if (isTimeout || watch.#expectsErrorAnswer) watch.#send.call(this, payload)
    else watch.#dropAnswer(payload)
    return this
  }

  get #expectsErrorAnswer (): boolean {
    return this.errored && this.#acting !== 'late' && !this.#listener.isHolding && !this.#reply.sent
  }

  #sendFirst (payload: unknown): void {
    this.hasSent = true
    this.answeredItself ||= this.#acting !== null || this.state === 'over'
    const isError = this.failed || this.errored || payload instanceof Error
    if (!isError) this.answeredWith = this.#reply.statusCode
    try {
      this.#send.call(this.#reply, payload)
    } catch (error) {
      // A serializer threw, so an error has yet to be sent in this answer's place.
      this.hasSent = false
      this.errored = true
      throw error
    }
  }

  #dropAnswer (payload: unknown): void {
    const isError = payload instanceof Error
    if (payload !== undefined) this.#reply.log.warn({ err: isError ? payload : undefined }, 'Reply was already sent, so a second answer was dropped')
    // Fastify makes an empty `send` for an async error handler whose answer it has not yet seen go out.
    const isEcho = this.errored && payload === undefined
    const isHandlers = this.#handlersReply === this.#reply ? !isEcho : this.#acting !== null
    if (!isHandlers || this.state === 'over') return
    if (this.state === 'detached') this.state = 'over'
    this.#onLateAnswer(isError)
  }

  static #watchedThen (this: FastifyReply, fulfilled: () => void, rejected: (error: Error) => void): void {
    const watch = HandlerWatch.#of(this)
    // An async handler that returns the reply before it has answered has a promise that tells nothing about its work.
    const hasYetToAnswer = !watch.hasSent || (watch.#acting !== null && !watch.answeredItself && !watch.failed)
    if (watch.state === 'running' && hasYetToAnswer) watch.#onDetach()
    if (watch.state !== 'running') return watch.#then.call(this, fulfilled, rejected)

    let isResumed = false
    const resume = (): void => {
      if (isResumed) return
      isResumed = true
      fulfilled()
    }
    (watch.#awaitingReply ??= []).push(resume)
    watch.#onIdle?.()
    watch.#then.call(this, resume, rejected)
  }

  #onDetach (): void {
    if (this.hasSent && this.answeredItself) return this.#onReturn(undefined)
    this.state = 'detached'
    this.#watchRaw()
  }

  #onReturn (value: unknown): void {
    // The reply's promise resolves on any answer, a timeout's too, while the callback may still be at work.
    if (this.state === 'detached' && value === undefined) return
    this.state = 'over'
    const reply = this.#reply
    if (this.hasSent) return value === undefined ? this.#announceEnd() : this.#onLateAnswer(value instanceof Error)
    if (reply.sent || reply.raw.headersSent) return this.#watchRaw()
    if (value !== undefined) return
    // A closed HTTP/2 stream keeps no trace of a raw answer, so there may have been one.
    if (reply.request.raw.httpVersionMajor === 2 && isClosed(reply)) return this.#onRawAnswer()
    // Fastify would send this empty answer itself, but not to a client that has left.
    reply.send()
  }

  #onThrow (error: unknown): void {
    this.state = 'over'
    // Tripping over an earlier answer says nothing about the handler's work.
    const isAnswered = this.hasSent || this.#reply.raw.headersSent
    this.failed ||= !(isAnswered && ALREADY_ANSWERED.has(Object(error).code))
    if (this.hasSent) this.#announceEnd()
    else if (this.#reply.sent) this.#onRawAnswer()
  }

  #onLateAnswer (isError: boolean): void {
    if (isError) this.failed = true
    else this.succeededLate = true
    this.#announceEnd()
  }

  #announceEnd (): void {
    if (this.state === 'over') this.#onIdle?.()
    if (this.hasEnded) this.#listener.onLateEnd()
  }

  #watchRaw (): void {
    onRawAnswer(this.#reply, () => { if (!this.hasSent) this.#onRawAnswer() })
  }

  // Even a route with no hooks shares the raw response with whatever wraps the server.
  #onRawAnswer (): void {
    this.answeredItself = this.#wroteRawItself
    this.#listener.onBypass()
  }
}
