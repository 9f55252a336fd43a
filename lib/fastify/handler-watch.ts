import { setImmediate as nextTurn } from 'node:timers/promises'
import type { FastifyReply, FastifyRequest } from 'fastify'
import { isClosed, onRawAnswer } from './raw-reply.js'
import type { Handler } from './route-contexts.js'
import { kExchange } from './state.js'

/**
 * - `running`: it has been called, and its promise, if it has one, is pending.
 * - `detached`: it has left the answer to a callback, so nothing will say when its work ends.
 * - `over`: it has returned or thrown.
 */
export type HandlerState = 'running' | 'detached' | 'over'

/** How a handler ended, or showed that it would, after an answer had been sent. */
export type LateEnd = 'succeeded' | 'failed' | 'silent'

export interface HandlerListener {
  /** Whether the answer is in the plugin's hands, waiting for the store. */
  readonly isHolding: boolean
  onLateEnd: () => void
  /** The handler answered on the raw response, which no hook sees. */
  onBypass: () => void
}

/**
 * Follows one handler, in any style, and keeps Fastify's rule that the first `send` wins. Fastify itself
 * knows of an answer only once it is written, which here is a store call later.
 */
export class HandlerWatch {
  state: HandlerState = 'running'
  lateEnd: LateEnd | null = null
  hasSent = false
  /** It threw before any answer. */
  threw = false
  /** The status of the first answer, if that was no error. */
  answeredWith: number | null = null
  /** Fastify is handling an error, so the next `send` is the error handler's. */
  errored = false
  /** The first answer certainly came from the handler. */
  answeredItself = false
  /** Fastify's `handlerTimeout` fired. */
  timedOut = false
  readonly #listener: HandlerListener
  readonly #reply: FastifyReply
  readonly #send: FastifyReply['send']
  readonly #then: FastifyReply['then']
  #inCall = false
  #isRelayingLateEnd = false
  #busyAfterFailure: Promise<boolean> | null = null
  /** Resumes whatever awaits the reply: the handler, an error handler or a hook. */
  #awaitingReply: Array<() => void> | null = null
  #onIdle: (() => void) | null = null

  constructor (listener: HandlerListener, reply: FastifyReply) {
    this.#listener = listener
    this.#reply = reply
    this.#send = reply.send
    this.#then = reply.then
    reply.send = HandlerWatch.#guardedSend
    reply.then = HandlerWatch.#watchedThen
  }

  run (handler: Handler, request: FastifyRequest): unknown {
    let result: unknown
    this.#inCall = true
    try {
      result = handler(request, this.#reply)
    } catch (error) {
      this.#onThrow()
      throw error
    } finally {
      this.#inCall = false
    }

    if (result === undefined || result === this.#reply) {
      this.#onDetach()
      return result
    }
    if (typeof (result as Partial<Promise<unknown>> | null)?.then !== 'function') {
      this.#onReturn(result)
      return result
    }
    return {
      then: (fulfilled: (value: unknown) => void, rejected: (error: unknown) => void) => Promise.resolve(result).then(value => {
        this.#onReturn(value)
        this.#relay(fulfilled, value)
      }, (error: unknown) => {
        this.#onThrow()
        this.#relay(rejected, error)
      })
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

  /** For a failure that is being held: whether an async handler worked on after it was sent. */
  async outlivesFailure (): Promise<boolean> {
    if (this.#busyAfterFailure === null && this.state !== 'running') return false
    if (await (this.#busyAfterFailure ?? this.#isBusyNextTurn())) return true
    if (this.state !== 'running') return false
    // Something awaits the reply. Only resuming it tells the handler from an error handler or a hook.
    for (const resume of this.#awaitingReply ?? []) resume()
    await nextTurn()
    return this.state === 'running'
  }

  // A handler that sends and then returns is a few microtasks from its end.
  async #isBusyNextTurn (): Promise<boolean> {
    await nextTurn()
    return this.state === 'running' && this.#awaitingReply === null
  }

  // Fastify sends what a handler ends with. After an error, that would pass for the error handler's answer.
  #relay (toFastify: (outcome: unknown) => void, outcome: unknown): void {
    this.#isRelayingLateEnd = this.hasSent
    toFastify(outcome)
    this.#isRelayingLateEnd = false
  }

  static #of (reply: FastifyReply): HandlerWatch {
    return reply.request[kExchange]!.execution!.watch
  }

  static #guardedSend (this: FastifyReply, payload?: unknown): FastifyReply {
    const watch = HandlerWatch.#of(this)
    const isError = payload instanceof Error
    if (isError && (payload as { code?: string }).code === 'FST_ERR_HANDLER_TIMEOUT') {
      // Fastify discards whatever answer is on its way when this fires, so it has to get through.
      watch.timedOut = true
    } else if (watch.hasSent && (watch.#listener.isHolding || !watch.errored || watch.#isRelayingLateEnd || this.sent)) {
      watch.#onSecondAnswer(payload)
      return this
    }

    if (!watch.hasSent) {
      watch.hasSent = true
      watch.answeredItself = watch.#inCall
      if (!isError && !watch.threw && !watch.errored) watch.answeredWith = this.statusCode
      if (watch.state === 'running' && (isError || this.statusCode >= 400)) watch.#busyAfterFailure = watch.#isBusyNextTurn()
    }
    try {
      return watch.#send.call(this, payload)
    } catch (error) {
      // A serializer threw, and the error has to be sent in this answer's place.
      watch.errored = true
      throw error
    }
  }

  #onSecondAnswer (payload: unknown): void {
    const isError = payload instanceof Error
    // Fastify sends this for an async error handler whose answer it has not yet seen go out.
    if (payload === undefined && this.errored && !this.#reply.sent) return
    if (payload !== undefined) this.#reply.log.warn({ err: isError ? payload : undefined }, 'Reply was already sent, so a second answer was dropped')
    if (this.state === 'detached' || (this.state === 'running' && !isError)) this.#endLate(isError ? 'failed' : 'succeeded')
  }

  static #watchedThen (this: FastifyReply, fulfilled: () => void, rejected: (error: Error) => void): void {
    const watch = HandlerWatch.#of(this)
    // An async handler that returns the reply before sending has a promise that tells nothing about its work.
    if (watch.state === 'running' && !watch.hasSent) watch.#onDetach()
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

  #endLate (end: LateEnd): void {
    this.lateEnd ??= end
    if (this.state === 'over') this.#onIdle?.()
    this.#listener.onLateEnd()
  }

  #onDetach (): void {
    this.state = this.hasSent ? 'over' : 'detached'
    if (this.hasSent) this.#endLate('silent')
    else this.#watchRaw()
  }

  #onReturn (value: unknown): void {
    // The reply's promise resolves on any answer, a timeout's too, while the callback may still be at work.
    if (this.state === 'detached' && value === undefined) return
    this.state = 'over'
    const reply = this.#reply
    if (this.hasSent) return this.#endLate(value === undefined ? 'silent' : value instanceof Error ? 'failed' : 'succeeded')
    if (reply.sent || reply.raw.headersSent) return this.#watchRaw()
    if (value !== undefined) return
    // A closed HTTP/2 stream keeps no trace of a raw answer, so there may have been one.
    if (reply.request.raw.httpVersionMajor === 2 && isClosed(reply)) return this.#listener.onBypass()
    // Fastify would send this empty answer itself, but not to a client that has left.
    reply.send()
  }

  #onThrow (): void {
    this.state = 'over'
    if (this.hasSent) return this.#endLate('failed')
    this.threw = true
    if (this.#reply.sent) this.#listener.onBypass()
  }

  #watchRaw (): void {
    onRawAnswer(this.#reply, () => { if (!this.hasSent) this.#listener.onBypass() })
  }
}
