import { Deadlines } from '../../core/deadlines.js'
import { StoreError } from '../../core/errors.js'
import type { StoreContext } from '../../core/store.js'
import type { RedisClient } from './client.js'
import { BATCH_SCRIPT, type Call, type Reply } from './script.js'

const COMMAND = 'idempotencyBatch'

type ScriptedClient = RedisClient & {
  [COMMAND]: (args: string[]) => Promise<Reply[]>
  duplicate: (options: object) => RedisClient
}

/**
 * Sends batches on the app's client. By default ioredis waits on a silent connection for many minutes,
 * and resetting it would make ioredis send the app's own commands twice. So while a call is stuck there,
 * a spare connection stands in.
 */
export class Link {
  readonly #client: ScriptedClient
  readonly #context: StoreContext
  readonly #deadlines: Deadlines
  #spare: ScriptedClient | null = null
  #stuckCalls = 0
  #closed = false

  constructor (client: RedisClient, context: StoreContext) {
    this.#context = context
    this.#deadlines = new Deadlines(context.timeoutMs)
    this.#client = this.#prepare(client)
  }

  async send (calls: Call[]): Promise<Reply[]> {
    const client = this.#stuckCalls > 0 ? this.#spare! : this.#client
    // ioredis would queue the call, and run it long after its request was refused.
    if (client.status !== 'ready') throw new StoreError(`Redis is not connected (the client is "${client.status}")`, false)

    const args = [`${calls.length}`]
    for (const call of calls) args.push(call[0])
    for (const call of calls) for (let i = 1; i < call.length; i++) args.push(call[i]!)
    const replies = client[COMMAND](args)
    return this.#deadlines.limit(() => replies, () => {
      // A Cluster client routes around a silent node by itself, once the cluster has failed it over.
      if (client === this.#client && !client.isCluster) this.#standIn(replies)
    })
  }

  close (): void {
    this.#closed = true
    this.#client.off('error', this.#context.onError)
    this.#spare?.disconnect()
    this.#deadlines.close()
  }

  #prepare (client: RedisClient): ScriptedClient {
    client.defineCommand(COMMAND, { lua: BATCH_SCRIPT })
    client.on('error', this.#context.onError)
    return client as ScriptedClient
  }

  #standIn (stuck: Promise<unknown>): void {
    if (this.#closed) return
    this.#stuckCalls++
    const { timeoutMs } = this.#context
    this.#spare ??= this.#prepare(this.#client.duplicate({
      lazyConnect: false,
      connectTimeout: timeoutMs,
      socketTimeout: timeoutMs,
      autoResendUnfulfilledCommands: false,
      retryStrategy: () => 200
    }))
    const unstick = (): void => { this.#stuckCalls-- }
    stuck.then(unstick, unstick)
  }
}
