import type { FastifyReply, FastifyRequest } from 'fastify'
import type { Handler } from './route-contexts.js'
import { kExchange } from './state.js'

/**
 * - `running`: it has been called, and its promise, if it has one, is pending.
 * - `detached`: it has left the answer to a callback, so nothing will say when its work ends.
 * - `over`: it has returned, has thrown, or only waits for its own answer to go out.
 */
export type HandlerState = 'running' | 'detached' | 'over'

export interface HandlerListener {
  /** Whether the answer is in the plugin's hands, waiting for the store. */
  readonly isHolding: boolean
  /** The handler has ended, or has shown how it ends, after an answer had been sent. */
  onLateEnd: (end: 'succeeded' | 'failed' | 'silent') => void
  /** The handler answered on the raw response, which no hook sees. */
  onBypass: () => void
}

/**
 * Follows one handler, in any style, and keeps Fastify's rule that the first `send` wins. Fastify itself
 * knows of an answer only once it is written, which here is a store call later.
 */
export class HandlerWatch {
  state: HandlerState = 'running'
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
  #hasSent = false
  #inCall = false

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
    // Fastify gets the same promise, since a query builder runs once for each `then`. Ours is called first.
    const promise = Promise.resolve(result)
    promise.then(value => this.#onReturn(value), () => this.#onThrow())
    return promise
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
    } else if (watch.#hasSent && (watch.#listener.isHolding || !watch.errored || this.sent)) {
      if (payload !== undefined) this.log.warn({ err: isError ? payload : undefined }, 'Reply was already sent, so a second answer was dropped')
      if (watch.state !== 'over' && (!isError || watch.state === 'detached')) watch.#listener.onLateEnd(isError ? 'failed' : 'succeeded')
      return this
    }

    if (!watch.#hasSent) {
      watch.#hasSent = true
      watch.answeredItself = watch.#inCall
      if (!isError && !watch.threw && !watch.errored) watch.answeredWith = this.statusCode
    }
    return watch.#send.call(this, payload)
  }

  // An async handler that returns or awaits the reply has a promise that tells nothing about its work.
  static #watchedThen (this: FastifyReply, fulfilled: () => void, rejected: (error: Error) => void): void {
    const watch = HandlerWatch.#of(this)
    if (watch.state === 'running') watch.#onDetach()
    watch.#then.call(this, fulfilled, rejected)
  }

  #onDetach (): void {
    if (this.#hasSent) {
      this.state = 'over'
      this.#listener.onLateEnd('silent')
    } else {
      this.state = 'detached'
      this.#watchRaw()
    }
  }

  #onReturn (value: unknown): void {
    // The reply's promise resolves on any answer, a timeout's too, while the callback may still be at work.
    if (this.state === 'detached' && value === undefined) return
    this.state = 'over'
    if (this.#hasSent) return this.#listener.onLateEnd(value === undefined ? 'silent' : value instanceof Error ? 'failed' : 'succeeded')
    if (this.#reply.sent || this.#reply.raw.headersSent) return this.#watchRaw()
    // Fastify would send this empty answer itself, but not to a client that has left.
    if (value === undefined) this.#reply.send()
  }

  #onThrow (): void {
    this.state = 'over'
    if (this.#hasSent) return this.#listener.onLateEnd('failed')
    this.threw = true
    if (this.#reply.sent) this.#listener.onBypass()
  }

  // To a client that has left, `end` raises no event, so the call itself is watched.
  #watchRaw (): void {
    const reply = this.#reply
    const { raw } = reply
    const onEnd = (): void => { if (!this.#hasSent && reply.sent) this.#listener.onBypass() }
    if (raw.writableEnded || (raw.destroyed && reply.sent)) return onEnd()

    const end = raw.end as (...args: unknown[]) => typeof raw
    raw.end = (...args: unknown[]) => {
      end.apply(raw, args)
      if (!this.#hasSent) this.#listener.onBypass()
      return raw
    }
    raw.once('close', onEnd)
  }
}
