import { type EventEmitter, once } from 'node:events'
import { setTimeout as sleep } from 'node:timers/promises'
import { Deadlines } from '../../core/deadlines.js'
import { StoreError } from '../../core/errors.js'
import type { StoreContext } from '../../core/store.js'
import type { NodeClient } from './client.js'
import type { Script } from './script.js'

const RECONNECT_INTERVAL_MS = 100
// Connecting takes several round trips, so a short `timeoutMs` must not make it impossible.
const MIN_CONNECT_TIMEOUT_MS = 1000

// ioredis must not queue, resend or reconnect by itself. A resent claim could land long after its request
// was refused, and WAIT says nothing about what an earlier socket wrote.
const OWN_OPTIONS = {
  lazyConnect: true,
  retryStrategy: null,
  sentinelRetryStrategy: null,
  reconnectOnError: null,
  enableOfflineQueue: false,
  enableAutoPipelining: false,
  maintNotifications: 'disabled',
  commandTimeout: undefined,
  socketTimeout: undefined,
  disconnectTimeout: 0,
  // Leave the old primary as soon as Sentinel announces a new one.
  failoverDetector: true,
  keyPrefix: '',
  readOnly: false,
  stringNumbers: false
}

/**
 * The store's own connection to one server, with the address and credentials of the app's client. It is separate
 * because WAIT blocks a connection, and because a silent one can be closed without disturbing the app's commands.
 */
export class Connection {
  /** Counts the sockets that this connection has opened. */
  epoch = 0
  /** Counts the commands sent. Redis runs them in that order. */
  sent = 0
  readonly #source: NodeClient
  readonly #redis: NodeClient
  readonly #deadlines: Deadlines
  #connecting: Promise<void> | null = null
  #nextAttemptMs = 0
  #dropped = false
  #closed = false
  #lastError: Error | null = null

  constructor (source: NodeClient, overrides: object, { timeoutMs, onError }: StoreContext) {
    const connectTimeout = Math.max(timeoutMs, MIN_CONNECT_TIMEOUT_MS)
    this.#source = source
    this.#deadlines = new Deadlines(timeoutMs)
    this.#redis = source.duplicate({ ...OWN_OPTIONS, connectTimeout, sentinelCommandTimeout: connectTimeout, ...overrides })
    this.#redis.on('connect', () => {
      // An idle socket must not keep the process alive. While a command is out, its time limit does.
      this.#redis.stream.unref()
      // ioredis puts no time limit on the handshake that follows the TCP connection.
      this.#deadlines.limit(async () => await this.#connecting, this.drop).catch(() => {})
    })
    // Every error ends the socket. After a failed SELECT, for one, ioredis would go on in database 0.
    this.#redis.on('error', error => {
      if (this.isReady) onError(error)
      this.#lastError ??= error
      this.drop()
    })
  }

  get isReady (): boolean {
    return this.#redis.status === 'ready' && !this.#dropped
  }

  /** Makes one attempt, which simultaneous callers share. */
  async connect (): Promise<void> {
    if (!this.isReady) await (this.#connecting ??= this.#connect().finally(() => { this.#connecting = null }))
  }

  /** A command that gets no reply within `timeoutMs` ends the socket, which fails every command on it. */
  send (command: string, args: string[]): Promise<unknown> {
    this.sent++
    return this.#deadlines.limit(() => this.#redis.call(command, args), this.drop)
  }

  /** Runs a script. `position` is the value of `sent` for the command that ran it. */
  async evaluate<Reply> (
    script: Script, args: string[], asking: boolean = false
  ): Promise<{ reply: Reply, position: number }> {
    for (let cached = true; ; cached = false) {
      // If ASKING fails, so does the script.
      if (asking) this.send('asking', []).catch(() => {})
      const reply = cached ? this.send('evalsha', [script.sha, ...args]) : this.send('eval', [script.lua, ...args])
      const position = this.sent
      try {
        return { reply: await reply as Reply, position }
      } catch (error) {
        if (!cached || !(error as Error).message.startsWith('NOSCRIPT')) throw error
      }
    }
  }

  /** Puts the commands that `send` makes into one write to the socket. */
  corked<Result> (send: () => Result): Result {
    const { stream } = this.#redis
    stream.cork()
    try {
      return send()
    } finally {
      stream.uncork()
    }
  }

  /** Ends the socket. The next `connect` looks the server up again. */
  readonly drop = (): void => {
    if (this.#dropped) return
    this.#dropped = true
    this.#redis.disconnect()
  }

  close (): void {
    this.#closed = true
    this.drop()
    this.#deadlines.close()
  }

  async #connect (): Promise<void> {
    const redis = this.#redis
    try {
      if (redis.status !== 'wait' && redis.status !== 'end') await once(redis as unknown as EventEmitter, 'end')
      const delayMs = this.#nextAttemptMs - performance.now()
      if (delayMs > 0) await sleep(delayMs)
      this.#nextAttemptMs = performance.now() + RECONNECT_INTERVAL_MS
      this.#lastError = null
      if (this.#closed) throw new Error('the store is closed')

      // An app that uses short-lived tokens replaces them in its client's options.
      redis.options.username = this.#source.options.username
      redis.options.password = this.#source.options.password
      this.#dropped = false
      this.epoch++
      await redis.connect()
      if (!this.isReady) throw new Error('the connection was closed')
    } catch (error) {
      throw new StoreError(`Redis is not connected: ${StoreError.from(this.#lastError ?? error).message}`, false)
    }
  }
}
