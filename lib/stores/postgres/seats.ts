import type { PostgresPool } from './pool.js'

const seatsByPool = new WeakMap<PostgresPool, Seats>()

/**
 * Keeps one of a pool's connections free of transactions. Otherwise handlers that hold a transaction and
 * also query the pool could take every connection, and wait for each other for ever.
 */
export class Seats {
  readonly #waiting: Array<() => void> = []
  readonly #count: number
  #free: number

  private constructor (count: number) {
    this.#free = this.#count = count
  }

  static of (pool: PostgresPool): Seats {
    const seats = seatsByPool.get(pool) ?? new Seats(Math.max(1, pool.options.max - 1))
    seatsByPool.set(pool, seats)
    return seats
  }

  /** More transactions are waiting than there are seats, so a new one would wait a while. */
  get isCrowded (): boolean {
    return this.#waiting.length > this.#count
  }

  /** Calls `onSeated` now, or in its turn. Each call is ended by one `leave`. */
  take (onSeated: () => void): void {
    if (this.#free === 0) {
      this.#waiting.push(onSeated)
      return
    }
    this.#free--
    onSeated()
  }

  leave (onSeated: () => void): void {
    const place = this.#waiting.indexOf(onSeated)
    if (place !== -1) this.#waiting.splice(place, 1)
    else if (this.#waiting.length > 0) this.#waiting.shift()!()
    else this.#free++
  }
}
