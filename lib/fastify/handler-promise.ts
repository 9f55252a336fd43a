import type { AfterAnswer } from '../core/outcome.js'
import type { Policy } from '../core/policy.js'

// A handler gets one of these errors when it tries to answer after something else has.
const ALREADY_ANSWERED = new Set(['ERR_HTTP_HEADERS_SENT', 'ERR_HTTP2_HEADERS_SENT', 'ERR_HTTP2_INVALID_STREAM'])

/**
 * Tracks whether a handler is still running, and what it did after the first answer. A timeout and a handler call
 * the same `reply.send`. What sets them apart is that a handler usually ends straight after its own answer.
 */
export class HandlerPromise {
  isPending = true
  /** Something awaits the reply, so the handler may be unable to end before the answer has gone out. */
  isReplyAwaited = false
  /** Whether the first answer may be a timeout's. It starts as true, because any code can write to the raw response. */
  mayBeInterrupted = true
  afterAnswer: AfterAnswer = 'stopped'
  /** True until a timer or I/O has run after the answer. A handler that ends in that time has done no further work. */
  #isSameTurn = false
  #awaiters: Array<() => void> = []
  #onChange: (() => void) | null = null

  /** `isInterruptible` says whether anything but the handler could have called `reply.send`. */
  onFirstSend (isInterruptible: boolean, { onFailure, transactional }: Policy): void {
    this.mayBeInterrupted = isInterruptible
    // Only these routes treat a handler that stopped differently from one that continued, and watching has a cost.
    if (this.isPending && isInterruptible && onFailure === 'release' && !transactional) this.#markSameTurn()
  }

  /** Returns the callback to give the reply's own `then`. `unblock` may call it early. */
  onAwait (fulfilled: () => void, isAnswered: boolean): () => void {
    if (!this.isPending) return fulfilled
    if (isAnswered && !this.isReplyAwaited) this.#noteIfContinued()
    let isCalled = false
    const fulfilOnce = (): void => {
      if (!isCalled) fulfilled()
      isCalled = true
    }
    this.#awaiters.push(fulfilOnce)
    this.isReplyAwaited = true
    this.wake()
    return fulfilOnce
  }

  onReturn (value: unknown, isAnswered: boolean): void {
    if (value instanceof Error) return this.onThrow(value, isAnswered)
    if (isAnswered && value !== undefined) this.afterAnswer = 'answered'
    else if (isAnswered) this.#noteIfContinued()
    this.#settle()
  }

  onThrow (error: unknown, isAnswered: boolean): void {
    if (isAnswered) this.afterAnswer = ALREADY_ANSWERED.has(Object(error).code) ? 'answered' : 'threw'
    this.#settle()
  }

  /** Gives the handler a turn in which to end. If it is awaiting the reply, that wait is ended early. */
  async unblock (): Promise<void> {
    await promiseCallbacksDone()
    if (!this.isPending || !this.isReplyAwaited) return
    this.isReplyAwaited = false
    for (const fulfilOnce of this.#awaiters.splice(0)) fulfilOnce()
    await this.#markSameTurn()
  }

  /** Resolves when the handler next ends or awaits the reply, or when `wake` is called. */
  nextChange (): Promise<void> {
    return new Promise(resolve => { this.#onChange = resolve })
  }

  wake (): void {
    this.#onChange?.()
  }

  #noteIfContinued (): void {
    if (this.mayBeInterrupted && !this.#isSameTurn && this.afterAnswer === 'stopped') this.afterAnswer = 'continued'
  }

  async #markSameTurn (): Promise<void> {
    this.#isSameTurn = true
    await promiseCallbacksDone()
    this.#isSameTurn = false
  }

  #settle (): void {
    this.isPending = false
    this.wake()
  }
}

// A tick that is queued from a promise callback runs after all other promise callbacks, and before any timer or I/O.
function promiseCallbacksDone (): Promise<void> {
  return new Promise(resolve => { Promise.resolve().then(() => process.nextTick(resolve)) })
}
