import { aBoolean, aString, checkOptions } from '../../core/check-options.js'
import { InvalidOption, StoreError } from '../../core/errors.js'
import type {
  Claim, Completion, IdempotencyStore, JournalWrite, LapsedPage, Lease, Owner, StoreContext, StoredRecord, TakeOver
} from '../../core/store.js'
import { Batcher, type BatchResult } from '../batcher.js'
import { assertConnected, byAddress, mastersOf, type RedisClient } from './client.js'
import { assertNoEviction } from './eviction.js'
import { Link } from './link.js'
import type { Call, Reply } from './script.js'

export interface RedisStoreOptions {
  /** Default: `idempotency:`. It follows the client's own `keyPrefix`. */
  prefix?: string
  /** Start even on a server that may evict records. Default: false. */
  allowEviction?: boolean
}

type Result = boolean | StoredRecord | null

const SCAN_COUNT = '1000'
const NOBODY = '-'

export function redisStore (client: RedisClient, options: RedisStoreOptions = {}): IdempotencyStore {
  if (typeof client?.defineCommand !== 'function') throw new InvalidOption('redisStore takes an ioredis client, such as fastify.redis')
  const { prefix = 'idempotency:', allowEviction = false } =
    checkOptions('redisStore options', options, { prefix: aString(/./, 'text that is not empty'), allowEviction: aBoolean })
  return new RedisStore(client, prefix, allowEviction)
}

class RedisStore implements IdempotencyStore {
  readonly #client: RedisClient
  readonly #prefix: string
  readonly #allowEviction: boolean
  #link!: Link
  #batcher!: Batcher<Call, Result>

  constructor (client: RedisClient, prefix: string, allowEviction: boolean) {
    this.#client = client
    this.#prefix = prefix
    this.#allowEviction = allowEviction
  }

  async open (context: StoreContext): Promise<void> {
    await assertConnected(this.#client)
    if (!this.#allowEviction) await assertNoEviction(this.#client)
    this.#link = new Link(this.#client, context, (calls, replies) => this.#takeBackClaims(calls, replies))
    // On a cluster, a script's keys must share a slot.
    const shape = this.#client.isCluster ? { lanes: 10_000, maxBatchCalls: 1 } : { lanes: 8, maxBatchCalls: 256, eagerCalls: 32 }
    this.#batcher = new Batcher({
      ...shape,
      timeoutMs: context.timeoutMs,
      recordOf: call => call.key,
      send: async calls => (await this.#link.send(calls)).map((reply, i) => toResult(reply, calls[i]!))
    })
  }

  async close (): Promise<void> {
    this.#link.close()
  }

  claim ({ id, token, fingerprint, leaseMs, ttlMs }: Claim): Promise<StoredRecord | null> {
    return this.#find({ name: 'claim', key: this.#prefix + id, token, px: leaseMs + ttlMs, text: `running ${token} ${ttlMs} ${fingerprint}\n` })
  }

  read (id: string): Promise<StoredRecord | null> {
    return this.#find({ name: 'read', key: this.#prefix + id, token: NOBODY, px: 0, text: '' })
  }

  takeOver ({ id, token, previousToken, leaseMs, ttlMs }: TakeOver): Promise<boolean> {
    return this.#ask('takeOver', id, previousToken, leaseMs + ttlMs, `running ${token} ${ttlMs}`)
  }

  renew ({ id, token, leaseMs }: Lease): Promise<boolean> {
    return this.#ask('renew', id, token, leaseMs)
  }

  append ({ id, token, text }: JournalWrite): Promise<boolean> {
    return this.#ask('append', id, token, 0, text)
  }

  complete ({ id, token, fingerprint, answer, ttlMs }: Completion): Promise<boolean> {
    return this.#ask('complete', id, token, ttlMs, `done ${fingerprint}\n${answer}`)
  }

  release ({ id, token }: Owner): Promise<boolean> {
    return this.#ask('release', id, token)
  }

  async listLapsed (cursor: string | null): Promise<LapsedPage> {
    const [nodeText, position = '0'] = (cursor ?? '0').split(':')
    const node = Number(nodeText)
    const masters = mastersOf(this.#client).sort(byAddress)
    // The client adds its keyPrefix to keys, but not to a pattern, and leaves it on what SCAN returns.
    const fullPrefix = (this.#client.options.keyPrefix ?? '') + this.#prefix
    const pattern = `${fullPrefix.replace(/[\\*?[\]]/g, '\\$&')}*`
    const [next, keys] = await masters[node]!.call('SCAN', position, 'MATCH', pattern, 'COUNT', SCAN_COUNT, 'TYPE', 'string') as [string, string[]]

    const ids = keys.map(key => key.slice(fullPrefix.length))
    const lapsed = await Promise.all(ids.map(id => this.#ask('lapsed', id, NOBODY)))
    const nextNode = node + 1 < masters.length ? `${node + 1}` : null
    return { ids: ids.filter((_, i) => lapsed[i]), cursor: next === '0' ? nextNode : `${node}:${next}` }
  }

  // ioredis sends a call again when its connection finally fails, which can be long after anybody watches for it.
  #takeBackClaims (calls: Call[], lateReplies: Reply[]): void {
    for (const [i, { name, key, token }] of calls.entries()) {
      // If this fails too, the key reads as abandoned, which is safe.
      if (name === 'claim' && lateReplies[i] === null) this.release({ id: key.slice(this.#prefix.length), token }).catch(() => {})
    }
  }

  #find (call: Call): Promise<StoredRecord | null> {
    return this.#batcher.offer(call) as Promise<StoredRecord | null>
  }

  #ask (name: Call['name'], id: string, token: string, px: number = 0, text: string = ''): Promise<boolean> {
    return this.#batcher.push({ name, key: this.#prefix + id, token, px, text }, text.length) as Promise<boolean>
  }
}

function toResult (reply: Reply, { name }: Call): BatchResult<Result> {
  if (reply === null) return null
  if (typeof reply === 'object' && reply.length === 1) return new StoreError(reply[0], false)
  if (typeof reply === 'number' || (name !== 'claim' && name !== 'read')) return Number(reply) === 1

  const text = typeof reply === 'string' ? reply : reply[0]
  const headEnd = text.indexOf('\n')
  const rest = text.slice(headEnd + 1)
  if (headEnd !== -1 && text.startsWith('done ')) return { finished: true, fingerprint: text.slice('done '.length, headEnd), answer: rest }

  const [, token, , fingerprint] = text.slice(0, headEnd).split(' ')
  if (typeof reply === 'string' || token === undefined || fingerprint === undefined) {
    return new StoreError('the key holds something that is not an idempotency record', false)
  }
  return { finished: false, fingerprint, token, lapsed: Number(reply[1]) === 1, journal: rest }
}
