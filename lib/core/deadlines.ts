import { StoreError } from './errors.js'

interface Call {
  deadlineMs: number
  /** Null once the call has settled. */
  reject: ((error: StoreError) => void) | null
  onTimeout: (() => void) | undefined
  next: Call | null
}

/** One time limit for many calls. They time out in the order they were made, so one timer serves them all. */
export class Deadlines {
  readonly #timeoutMs: number
  #oldest: Call | null = null
  #newest: Call | null = null
  #timer: NodeJS.Timeout | null = null
  #closed = false

  constructor (timeoutMs: number) {
    this.#timeoutMs = timeoutMs
  }

  /** Every failure comes out as a `StoreError`. */
  limit<Result> (start: () => Promise<Result>, onTimeout?: () => void): Promise<Result> {
    return new Promise((resolve, reject) => {
      const call = this.#track(reject, onTimeout)
      const fail = (error: unknown): void => {
        this.#forget(call)
        reject(StoreError.from(error))
      }
      try {
        start().then(result => {
          this.#forget(call)
          resolve(result)
        }, fail)
      } catch (error) {
        fail(error)
      }
    })
  }

  #track (reject: (error: StoreError) => void, onTimeout: (() => void) | undefined): Call {
    const call: Call = { deadlineMs: performance.now() + this.#timeoutMs, reject, onTimeout, next: null }
    if (this.#newest === null) this.#oldest = call
    else this.#newest.next = call
    this.#newest = call
    if (this.#timer === null) this.#timer = setTimeout(this.#expire, this.#timeoutMs)
    else if (this.#oldest === call) this.#timer.ref()
    return call
  }

  #forget (call: Call): void {
    call.reject = null
    call.onTimeout = undefined
    while (this.#oldest?.reject === null) {
      const settled: Call = this.#oldest
      this.#oldest = settled.next
      // Or one old call would keep every later one from the garbage collector's quick passes.
      settled.next = null
    }
    if (this.#oldest !== null) return
    this.#newest = null
    if (this.#closed) this.#clearTimer()
    else this.#timer?.unref()
  }

  // After a stall, timers run before sockets are read. Replies that have arrived get their turn first.
  readonly #expire = (): void => {
    const nowMs = performance.now()
    setImmediate(() => {
      while (this.#oldest !== null && this.#oldest.deadlineMs <= nowMs) {
        const { reject, onTimeout } = this.#oldest
        this.#forget(this.#oldest)
        reject?.(new StoreError(`the store did not answer within ${this.#timeoutMs} ms`, true))
        onTimeout?.()
      }
      this.#clearTimer()
      if (this.#oldest !== null) this.#timer = setTimeout(this.#expire, Math.max(1, this.#oldest.deadlineMs - nowMs))
    })
  }

  /** Calls that are still out keep their limit. */
  close (): void {
    this.#closed = true
    if (this.#oldest === null) this.#clearTimer()
  }

  #clearTimer (): void {
    if (this.#timer !== null) clearTimeout(this.#timer)
    this.#timer = null
  }
}
