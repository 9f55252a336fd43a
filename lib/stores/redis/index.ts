import { aBoolean, aString, checkOptions } from '../../core/check-options.js'
import { InvalidOption, StoreError } from '../../core/errors.js'
import type {
  Claim, Completion, IdempotencyStore, JournalWrite, LapsedPage, Lease, Owner, StoreContext, StoredRecord, TakeOver
} from '../../core/store.js'
import { startReaper } from '../reaper.js'
import { verifyCalls } from '../verify.js'
import {
  assertDurable, assertNoEviction, assertRights, DURABILITIES, type Durability, refusesWritesForNow
} from './checks.js'
import { assertConnected, type ClusterClient, type NodeClient, type RedisClient, unreachable } from './client.js'
import { ClusterRouter, type Router, SingleRouter } from './router.js'
import type { Call } from './script.js'
import { indexKeyOf, SCAN_COUNT, scanPatternOf, UnfinishedIndex } from './unfinished-index.js'

export interface RedisStoreOptions {
  /** Default: `idempotency:`. It follows the client's own `keyPrefix`. */
  prefix?: string
  /** Start even on a server that may evict records. Default: false. */
  allowEviction?: boolean
  /**
   * What start-up requires: an append-only file (`'aof'`, the default), a replica, or nothing. Unless it is
   * `'unchecked'`, a claim, step or answer counts once every replica seen in the last 30 s has it.
   */
  durability?: Durability
  /**
   * Keep an index of the keys with no answer, so that listing and counting them reads no others. It needs a server
   * that does not enforce hash slots. Default: false.
   */
  indexUnfinished?: boolean
}

// This marks a cursor into the index. The cursor of a scan of all keys starts with a digit.
const INDEX_CURSOR = 'index:'
const SWEEP_INTERVAL_MS = 5000
// The token for calls that need no owner.
const NO_TOKEN = '-'
// Batches report the replicas that they see. Polling finds those that come and go while no request arrives.
const REPLICA_POLL_MS = 500

export function redisStore (client: RedisClient, options: RedisStoreOptions = {}): IdempotencyStore {
  if (typeof client?.defineCommand !== 'function') {
    throw new InvalidOption('redisStore takes an ioredis client, such as fastify.redis')
  }
  const checked = checkOptions('redisStore options', options, {
    prefix: aString(/./, 'text that is not empty'),
    allowEviction: aBoolean,
    indexUnfinished: aBoolean,
    durability: {
      expected: "'aof', 'replica' or 'unchecked'", accepts: value => DURABILITIES.includes(value as Durability)
    }
  })
  const { prefix = 'idempotency:', allowEviction = false, durability = 'aof', indexUnfinished = false } = checked
  if (indexUnfinished && client.isCluster) throw new InvalidOption('"indexUnfinished" does not work on a Redis Cluster')
  return new RedisStore(client, { prefix, allowEviction, durability, indexUnfinished })
}

class RedisStore implements IdempotencyStore {
  readonly #client: RedisClient
  /** It includes the client's `keyPrefix`. */
  readonly #prefix: string
  readonly #allowEviction: boolean
  readonly #durability: Durability
  readonly #index: UnfinishedIndex | undefined
  #context!: StoreContext
  #router!: Router
  #poll: NodeJS.Timeout | undefined
  #stopSweep: (() => Promise<void>) | undefined

  constructor (client: RedisClient, { prefix, allowEviction, durability, indexUnfinished }: Required<RedisStoreOptions>) {
    this.#client = client
    this.#prefix = (client.options.keyPrefix ?? '') + prefix
    this.#allowEviction = allowEviction
    this.#durability = durability
    if (indexUnfinished) this.#index = new UnfinishedIndex(() => this.#router.primaries()[0]!.connection, this.#prefix)
  }

  async open (context: StoreContext): Promise<void> {
    const client = this.#client
    await assertConnected(client)
    // No client's key gives an id that starts with "@".
    const listKey = this.#durability === 'unchecked' ? null : `${this.#prefix}@replicas`
    const options = { context, listKey, indexKey: this.#index && indexKeyOf(this.#prefix) }
    this.#context = context
    this.#router = client.isCluster
      ? new ClusterRouter(client as ClusterClient, options)
      : new SingleRouter(client as NodeClient, options)
    client.on('error', context.onError)
    try {
      for (const { connection } of this.#router.primaries()) {
        await connection.connect().catch((error: unknown) => { throw unreachable(error) })
        if (!this.#allowEviction) await assertNoEviction(connection)
        await assertDurable(connection, this.#durability)
      }
    } catch (error) {
      await this.close()
      throw error
    }
    const index = this.#index
    this.#stopSweep = index && startReaper(() => index.maintain(), SWEEP_INTERVAL_MS, context.onError)
    if (listKey === null) return
    this.#poll = setInterval(() => this.#refreshReplicas(), REPLICA_POLL_MS).unref()
    await this.#refreshReplicas()
  }

  async verify (): Promise<void> {
    for (const { connection } of this.#router.primaries()) {
      await assertRights(connection, this.#prefix, this.#durability, this.#client.isCluster, this.#index !== undefined)
    }
    await verifyCalls(this, this.#context, refusesWritesForNow)
  }

  async close (): Promise<void> {
    clearInterval(this.#poll)
    await this.#stopSweep?.()
    this.#client.off('error', this.#context.onError)
    this.#router.close()
  }

  claim ({ id, token, fingerprint, leaseMs, ttlMs }: Claim): Promise<StoredRecord | null> {
    return this.#send('claim', id, token, leaseMs + ttlMs, `running ${token} ${ttlMs} ${fingerprint}\n`)
  }

  read (id: string): Promise<StoredRecord | null> {
    return this.#send('read', id, NO_TOKEN)
  }

  takeOver ({ id, token, previousToken, leaseMs, ttlMs }: TakeOver): Promise<boolean> {
    return this.#send('takeOver', id, previousToken, leaseMs + ttlMs, `running ${token} ${ttlMs}`)
  }

  renew ({ id, token, leaseMs }: Lease): Promise<boolean> {
    return this.#send('renew', id, token, leaseMs)
  }

  append ({ id, token, text }: JournalWrite): Promise<boolean> {
    return this.#send('append', id, token, 0, text)
  }

  complete ({ id, token, fingerprint, answer, ttlMs }: Completion): Promise<boolean> {
    return this.#send('complete', id, token, ttlMs, `done ${fingerprint}\n${answer}`)
  }

  release ({ id, token }: Owner): Promise<boolean> {
    return this.#send('release', id, token)
  }

  async listLapsed (cursor: string | null): Promise<LapsedPage> {
    if (this.#index === undefined || cursor?.startsWith(INDEX_CURSOR) === false) return this.#walk(cursor)
    const page = await this.#index.page(cursor?.slice(INDEX_CURSOR.length) ?? null)
    // Until the index is complete, only a walk finds every key.
    return page === null ? this.#walk(null) : { ...page, cursor: page.cursor && INDEX_CURSOR + page.cursor }
  }

  async #walk (cursor: string | null): Promise<LapsedPage> {
    const [nodeText, position = '0'] = (cursor ?? '0').split(':')
    const node = Number(nodeText)
    const primaries = this.#router.primaries()
    const connection = primaries[node]?.connection
    if (connection === undefined) throw new StoreError('the Redis Cluster lost a node during the listing', false)

    await connection.connect()
    const scan = [position, 'MATCH', scanPatternOf(this.#prefix), 'COUNT', `${SCAN_COUNT}`, 'TYPE', 'string']
    const [next, keys] = await connection.send('scan', scan) as [string, string[]]

    const ids = keys.map(key => key.slice(this.#prefix.length))
    const lapsedMs = await Promise.all(ids.map(id => this.#send<number>('lapsed', id, NO_TOKEN)))
    const nextNode = node + 1 < primaries.length ? `${node + 1}` : null
    return {
      ids: ids.filter((_, i) => lapsedMs[i]! >= 0),
      lapsedMs: lapsedMs.filter(ms => ms >= 0),
      cursor: next === '0' ? nextNode : `${node}:${next}`
    }
  }

  /** Never rejects. After a failure, the next batch refreshes first, and its calls report the cause. */
  async #refreshReplicas (): Promise<void> {
    await Promise.allSettled(this.#router.primaries().map(primary => primary.refresh()))
  }

  #send<Result> (name: Call['name'], id: string, token: string, px: number = 0, text: string = ''): Promise<Result> {
    return this.#router.send({ name, key: this.#prefix + id, token, px, text, asking: false }) as Promise<Result>
  }
}
