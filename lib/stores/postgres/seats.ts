import type { PostgresPool } from './pool.js'

const seatsByPool = new WeakMap<PostgresPool, Seats>()

/**
 * Keeps one of a pool's connections free of transactions. Otherwise handlers that hold a transaction and
 * also query the pool could take every connection, and wait for each other for ever.
 */
export class Seats {
  readonly #waiting = new Set<() => void>()
  #free: number

  private constructor (count: number) {
    this.#free = count
  }

  static of (pool: PostgresPool): Seats {
    const seats = seatsByPool.get(pool) ?? new Seats(Math.max(1, pool.options.max - 1))
    seatsByPool.set(pool, seats)
    return seats
  }

  /** Calls `onSeated` now, or in its turn. Each call is ended by one `leave`. */
  take (onSeated: () => void): void {
    if (this.#free === 0) {
      this.#waiting.add(onSeated)
      return
    }
    this.#free--
    onSeated()
  }

  leave (onSeated: () => void): void {
    if (this.#waiting.delete(onSeated)) return
    const [next] = this.#waiting
    if (next === undefined) {
      this.#free++
      return
    }
    this.#waiting.delete(next)
    next()
  }
}
