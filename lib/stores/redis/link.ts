import { Deadlines } from '../../core/deadlines.js'
import { StoreError } from '../../core/errors.js'
import type { StoreContext } from '../../core/store.js'
import { mastersOf, type RedisClient } from './client.js'
import { BATCH_SCRIPT, type Call, type Reply, scriptArguments } from './script.js'

const COMMAND = 'idempotencyBatch'

type ScriptedClient = RedisClient & {
  [COMMAND]: (args: string[]) => Promise<Reply[]>
  duplicate: (...overrides: object[]) => RedisClient
  condition?: { select: number }
}

/** For a batch that ran after all, when its calls had already failed. */
type LateListener = (calls: Call[], replies: Reply[]) => void

/**
 * Sends batches on the app's client. By default ioredis waits on a silent connection for many minutes,
 * and stays for ever on a primary that has become a replica. Resetting it would make ioredis send the
 * app's own commands twice, so for as long as either lasts, a spare connection stands in.
 */
export class Link {
  readonly #client: ScriptedClient
  readonly #context: StoreContext
  readonly #deadlines: Deadlines
  readonly #onLate: LateListener
  #spare: ScriptedClient | null = null
  /** A duplicate starts from the client's options, which do not follow `select`. */
  #database: number | undefined
  #stuckCalls = 0
  #probing = false
  #onReplica = false
  #corked = false
  #closed = false

  constructor (client: RedisClient, context: StoreContext, onLate: LateListener) {
    this.#context = context
    this.#deadlines = new Deadlines(context.timeoutMs)
    this.#onLate = onLate
    this.#client = this.#prepare(client)
    client.on('ready', this.#onReconnect)
  }

  async send (calls: Call[]): Promise<Reply[]> {
    const client = this.#stuckCalls > 0 || this.#probing || this.#onReplica ? this.#standIn() : this.#client
    // ioredis would queue the call, and run it long after its request was refused.
    if (client.status !== 'ready') throw new StoreError(`Redis is not connected (the client is "${client.status}")`, false)
    this.#database = client.condition?.select

    if (client.isCluster) this.#corkForThisTick(client)
    const replies = client[COMMAND](scriptArguments(calls))
    try {
      return await this.#deadlines.limit(() => replies, () => this.#onTimeout(client, calls, replies))
    } catch (error) {
      this.#probeAfter(error as Error, client)
      if (!isFromReplica(error as Error)) throw error
      if (client === this.#client && !client.isCluster) this.#onReplica = true
      throw new StoreError((error as Error).message, false)
    }
  }

  close (): void {
    this.#closed = true
    this.#client.off('error', this.#context.onError)
    this.#client.off('ready', this.#onReconnect)
    this.#spare?.disconnect()
    this.#deadlines.close()
  }

  #prepare (client: RedisClient): ScriptedClient {
    client.defineCommand(COMMAND, { lua: BATCH_SCRIPT })
    client.on('error', this.#context.onError)
    return client as ScriptedClient
  }

  // On a cluster each call is a script of its own, but those for one node can still share a packet.
  #corkForThisTick (cluster: RedisClient): void {
    if (this.#corked) return
    this.#corked = true
    const streams = mastersOf(cluster).map(node => node.stream)
    for (const stream of streams) stream?.cork()
    process.nextTick(() => {
      this.#corked = false
      for (const stream of streams) stream?.uncork()
    })
  }

  readonly #onReconnect = (): void => {
    this.#onReplica = false
  }

  #onTimeout (client: ScriptedClient, calls: Call[], replies: Promise<Reply[]>): void {
    const ended = replies.then(late => this.#onLate(calls, late), (error: Error) => { this.#probeAfter(error, client) })
    if (client !== this.#client) return
    this.#stuckCalls++
    ended.then(() => this.#stuckCalls--)
    // Now, so that it is connected by the next call.
    this.#standIn()
  }

  // With `commandTimeout` a stuck call ends though its connection is still silent, so only a ping can tell when that is over.
  async #probeAfter (error: Error, client: ScriptedClient): Promise<void> {
    if (client !== this.#client || this.#probing || !isCommandTimeout(error)) return
    this.#probing = true
    this.#standIn()
    while (this.#probing && !this.#closed) this.#probing = await client.ping().then(() => false, isCommandTimeout)
  }

  #standIn (): ScriptedClient {
    if (this.#closed) return this.#client
    const { timeoutMs } = this.#context
    const impatient = { connectTimeout: timeoutMs, socketTimeout: timeoutMs, disconnectTimeout: 0, autoResendUnfulfilledCommands: false }
    this.#spare ??= this.#prepare(this.#client.isCluster
      ? this.#client.duplicate([], { lazyConnect: false, redisOptions: { ...this.#client.options.redisOptions, ...impatient } })
      : this.#client.duplicate({ lazyConnect: false, ...impatient, db: this.#database, retryStrategy: () => 200, reconnectOnError: isFromReplica }))
    // On a cluster, the other nodes still answer the app's client.
    return this.#client.isCluster && this.#spare.status !== 'ready' ? this.#client : this.#spare
  }
}

function isFromReplica (error: Error): boolean {
  return error.message.startsWith('READONLY')
}

function isCommandTimeout (error: Error): boolean {
  return error.message === 'Command timed out'
}
