import { StoreError } from '../../core/errors.js'
import type { Connection } from './connection.js'
import { REPLICA_MEMORY_SECONDS, REPLICAS_SCRIPT } from './script.js'

// WAIT holds up the commands behind it, and lease renewals among them must still finish within `timeoutMs`.
// So one WAIT lasts a quarter of that, and a batch tries a few.
const WAITS_PER_TIMEOUT = 4
const MAX_WAITS = 3

// Looking for replicas costs Redis about as much as a lone call. A first replica needs longer than this to copy
// the data set, and no write waits for it until it has.
const LOOK_INTERVAL_MS = 5

interface Wait {
  epoch: number
  /** It covers the commands up to this position on the connection. */
  position: number
  replicas: number
  acknowledged: Promise<number>
}

/**
 * Waits until a primary's replicas have a batch. A replica that has just left still counts, because a failover
 * disconnects the replica that it promotes, while the old primary goes on taking writes.
 */
export class Replicas {
  /** How many replicas any process has seen on this primary lately, as of the last refresh. */
  expected = 0
  readonly #connection: Connection
  readonly #listKey: () => string | undefined
  readonly #waitMs: number
  #refreshedEpoch: number | null = null
  #refreshing: Promise<void> | null = null
  #nextLookMs = 0
  #lastWait: Wait | null = null
  /** The last batch was not confirmed. Until one is, each gets a single WAIT, so that the queue keeps moving. */
  #failing = false

  constructor (connection: Connection, listKey: () => string | undefined, timeoutMs: number) {
    this.#connection = connection
    this.#listKey = listKey
    this.#waitMs = Math.ceil(timeoutMs / WAITS_PER_TIMEOUT)
  }

  /** False on a new socket, which may lead to another primary, and after a failed refresh. */
  get isCurrent (): boolean {
    return this.#refreshedEpoch === this.#connection.epoch
  }

  /** How many replicas the next script should expect, or null if it need not look for any. */
  expectedByNextScript (): number | null {
    if (this.expected > 0) return this.expected
    const nowMs = performance.now()
    if (nowMs < this.#nextLookMs) return null
    this.#nextLookMs = nowMs + LOOK_INTERVAL_MS
    return 0
  }

  /** Adds the connected replicas to the list in Redis, and reads how many it holds. */
  refresh (): Promise<void> {
    return (this.#refreshing ??= this.#refresh().finally(() => { this.#refreshing = null }))
  }

  /** Rejects unless every replica has the commands up to `position`. `seen` is how many the batch saw, if it looked. */
  async confirm (epoch: number, position: number, seen: number | null): Promise<void> {
    const connected = seen ?? this.expected
    if (connected !== this.expected) {
      // Batches that are already on their way must wait for a new replica too.
      this.expected = Math.max(connected, this.expected)
      await this.refresh()
    }
    const replicas = Math.max(connected, this.expected)
    if (replicas === 0) return

    const acknowledged = connected < replicas ? connected : await this.#waitWithRetries(epoch, position, replicas)
    this.#failing = acknowledged < replicas
    if (this.#failing) {
      throw new Error(
        `only ${acknowledged} of ${replicas} Redis replicas confirmed the call. ` +
        `A replica that has gone is waited for until ${REPLICA_MEMORY_SECONDS} s after it was last seen`
      )
    }
  }

  async #waitWithRetries (epoch: number, position: number, replicas: number): Promise<number> {
    for (let waits = 1; ; waits++) {
      const acknowledged = await this.#wait(epoch, position, replicas)
      if (acknowledged >= replicas || this.#failing || waits === MAX_WAITS) return acknowledged
    }
  }

  /** Batches that were sent before a WAIT share it, so at most one blocks the connection. */
  #wait (epoch: number, position: number, replicas: number): Promise<number> {
    if (epoch !== this.#connection.epoch) {
      throw new Error('the connection to Redis was lost before its replicas confirmed the call')
    }
    const last = this.#lastWait
    if (last?.epoch === epoch && last.position >= position && last.replicas >= replicas) return last.acknowledged
    const reply = this.#connection.send('wait', [`${replicas}`, `${this.#waitMs}`]) as Promise<number>
    const acknowledged = reply.then(count => {
      // A WAIT that came up short is not shared any longer, so that the next try sends a new one.
      if (count < replicas) this.#lastWait = null
      return count
    })
    this.#lastWait = { epoch, position: this.#connection.sent, replicas, acknowledged }
    return acknowledged
  }

  async #refresh (): Promise<void> {
    const { epoch } = this.#connection
    const key = this.#listKey()
    const count = async (...keys: string[]): Promise<number> =>
      (await this.#connection.evaluate<number>(REPLICAS_SCRIPT, [`${keys.length}`, ...keys])).reply
    try {
      this.expected = await (key === undefined ? count() : count(key)).catch((error: Error) => {
        // The list's slot is moving to another node of a Cluster. Until it has, only connected replicas count.
        if (/^(ASK|MOVED) /.test(error.message)) return count()
        throw error
      })
      this.#refreshedEpoch = epoch
    } catch (error) {
      this.#refreshedEpoch = null
      throw new StoreError(`cannot list the replicas of Redis: ${(error as Error).message}`, false)
    }
  }
}
