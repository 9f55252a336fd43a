import { StoreError } from '../core/errors.js'

const MAX_QUEUED_CALLS = 20_000

const MAX_BATCH_BYTES = 1024 * 1024
const MAX_RETRY_DELAY_MS = 64

/** The call had no effect because its record was busy, and goes into a later batch. */
export const AGAIN = Symbol('again')
/** The call had no effect and may have failed its batch, so it is now sent only with other such calls for its record. */
export const AGAIN_ALONE = Symbol('again, alone')

/** The call had no effect because the batch's reply had reached `MAX_REPLY_BYTES`. It goes first in the next batch. */
export const NO_ROOM = Symbol('no room')

/** A store stops adding records to a batch's reply once the reply has this many bytes. */
export const MAX_REPLY_BYTES = 2 * 1024 * 1024

export type BatchResult<Result> = Result | StoreError | typeof AGAIN | typeof AGAIN_ALONE | typeof NO_ROOM

export interface BatcherOptions<Call, Result> {
  /** Resolves to one result a call, in order. It must settle, because it holds one of the lanes until it does. */
  send: (calls: Call[]) => Promise<Array<BatchResult<Result>>>
  recordOf: (call: Call) => string
  /** How many batches may be in flight at once. Each is said to hold a lane. */
  lanes: number
  maxBatchCalls: number
  /** Once this many calls are queued they are sent at once, so that the store works while this process goes on. */
  eagerCalls?: number
  /** How long calls may wait for more calls to join their batch, when sending them sooner would gain nothing. */
  lingerMs?: () => number
  timeoutMs: number
}

// This is a class because V8 would learn to allocate an object literal in the old heap. There it would keep its whole
// request in memory until a full garbage collection.
class Queued<Call, Result> {
  retries = 0
  alone = false

  constructor (
    readonly call: Call,
    readonly bytes: number,
    /** It is a claim or a read, and so is answered by a record that is finished. */
    readonly isLookup: boolean,
    readonly deadlineMs: number,
    readonly resolve: (result: Result) => void,
    readonly reject: (error: StoreError) => void
  ) {}
}

/** Sends the calls of one turn of the event loop together. */
export class Batcher<Call, Result> {
  readonly #options: BatcherOptions<Call, Result>
  #queue: Array<Queued<Call, Result>> = []
  #busyLanes = 0
  #scheduled = false
  #lastBatchCalls = 0

  constructor (options: BatcherOptions<Call, Result>) {
    this.#options = options
  }

  /** For a claim or a read. These start new work, so an overloaded store turns them away. */
  offer (call: Call): Promise<Result> {
    if (this.#queue.length < MAX_QUEUED_CALLS) return this.#add(call, 0, true)
    return Promise.reject(new StoreError(`${MAX_QUEUED_CALLS} calls are already queued for the store`, false))
  }

  /** For a write, which is never turned away. */
  push (call: Call, bytes: number): Promise<Result> {
    return this.#add(call, bytes, false)
  }

  #add (call: Call, bytes: number, isLookup: boolean): Promise<Result> {
    return new Promise((resolve, reject) => {
      this.#enqueue(new Queued(call, bytes, isLookup, performance.now() + this.#options.timeoutMs, resolve, reject))
    })
  }

  #enqueue (queued: Queued<Call, Result>): void {
    const length = this.#queue.push(queued)
    // With no other call in flight, send at once: waiting would only add latency.
    const isQuiet = this.#lastBatchCalls === 1 && this.#busyLanes === 0 && !this.#scheduled && !this.#options.lingerMs?.()
    if (isQuiet || length === this.#options.eagerCalls) this.#sendQueued()
    else this.#schedule()
  }

  #schedule (): void {
    if (this.#scheduled || this.#busyLanes === this.#options.lanes) return
    this.#scheduled = true
    const lingerMs = this.#options.lingerMs?.() ?? 0
    if (lingerMs > 0) setTimeout(this.#flush, lingerMs)
    else setImmediate(this.#flush)
  }

  readonly #flush = (): void => {
    this.#scheduled = false
    this.#sendQueued()
  }

  #sendQueued (): void {
    while (this.#queue.length > 0 && this.#busyLanes < this.#options.lanes) {
      const batch = this.#takeBatch()
      if (batch.length > 0) this.#send(batch)
    }
  }

  #takeBatch (): Array<Queued<Call, Result>> {
    const nowMs = performance.now()
    const suspects = this.#queue[0]!.alone ? this.#gatherSuspects() : 0
    const batch: Array<Queued<Call, Result>> = []
    let bytes = 0
    let taken = 0
    for (const queued of this.#queue) {
      if (suspects > 0 ? taken === suspects : queued.alone) break
      if (batch.length > 0 && bytes + queued.bytes > MAX_BATCH_BYTES) break
      taken++
      if (queued.deadlineMs <= nowMs) {
        queued.reject(new StoreError('the store was too busy to take the call in time', false))
        continue
      }
      bytes += queued.bytes
      if (batch.push(queued) === this.#options.maxBatchCalls) break
    }
    this.#queue.splice(0, taken)
    return batch
  }

  /**
   * Moves every `alone` call for the first call's record to the front, and returns their number. They go in one
   * batch, so a blocked record costs one wait however many calls ask for it.
   */
  #gatherSuspects (): number {
    const { recordOf } = this.#options
    const record = recordOf(this.#queue[0]!.call)
    const isSuspect = (queued: Queued<Call, Result>): boolean => queued.alone && recordOf(queued.call) === record
    const suspects = this.#queue.filter(isSuspect)
    if (suspects.length > 1) this.#queue = suspects.concat(this.#queue.filter(queued => !isSuspect(queued)))
    return suspects.length
  }

  async #send (batch: Array<Queued<Call, Result>>): Promise<void> {
    this.#busyLanes++
    this.#lastBatchCalls = batch.length
    try {
      const results = await this.#options.send(batch.map(queued => queued.call))
      if (results.includes(NO_ROOM)) this.#putBack(batch, results)
      for (let i = 0; i < batch.length; i++) this.#settle(batch[i]!, results[i]!)
    } catch (error) {
      const failure = StoreError.from(error)
      for (const queued of batch) queued.reject(failure)
    }
    this.#busyLanes--
    if (this.#queue.length > 0) this.#schedule()
  }

  /** Puts back the calls that had no room. Those that ask for an answer which this batch has read share that read. */
  #putBack (batch: Array<Queued<Call, Result>>, results: Array<BatchResult<Result>>): void {
    const { recordOf } = this.#options
    const answers = new Map<string, Result>()
    for (const [i, result] of results.entries()) {
      if (Object(result).finished === true) answers.set(recordOf(batch[i]!.call), result as Result)
    }
    this.#queue = [...batch.filter((_, i) => results[i] === NO_ROOM), ...this.#queue].filter(queued => {
      const answer = queued.isLookup ? answers.get(recordOf(queued.call)) : undefined
      if (answer !== undefined) queued.resolve(answer)
      return answer === undefined
    })
  }

  #settle (queued: Queued<Call, Result>, result: BatchResult<Result>): void {
    if (result === AGAIN || result === AGAIN_ALONE) {
      queued.alone ||= result === AGAIN_ALONE
      if (queued.retries++ === 0) this.#enqueue(queued)
      else setTimeout(() => this.#enqueue(queued), Math.min(2 ** (queued.retries - 2), MAX_RETRY_DELAY_MS))
    } else if (result instanceof StoreError) {
      queued.reject(result)
    } else if (result !== NO_ROOM) {
      queued.resolve(result)
    }
  }
}
