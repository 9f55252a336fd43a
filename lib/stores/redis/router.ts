import slotOf from 'cluster-key-slot'
import { StoreError } from '../../core/errors.js'
import type { StoreContext } from '../../core/store.js'
import type { ClusterClient, NodeClient } from './client.js'
import { Connection } from './connection.js'
import { Primary, type Result } from './primary.js'
import { Replicas } from './replicas.js'
import type { Call } from './script.js'

const MAX_REDIRECTS = 5
const SLOTS_REFRESH_INTERVAL_MS = 100
const MAX_LIST_KEY_TRIES = 1000

export interface RouterOptions {
  context: StoreContext
  /** The name of the key that lists a primary's replicas, or null when nothing waits for them. */
  listKey: string | null
  /** The name of the index of unfinished records, if the store keeps one. */
  indexKey: string | undefined
}

/** Finds the primary for a call, and connects to each one when it is first needed. */
export abstract class Router {
  readonly #options: RouterOptions
  readonly #primaries = new Map<string | number, Primary>()
  #closed = false

  constructor (options: RouterOptions) {
    this.#options = options
  }

  /** The servers that hold keys, in an order that stays the same from call to call, as a listing's cursor needs. */
  abstract primaries (): Primary[]

  abstract send (call: Call): Promise<Result>

  close (): void {
    this.#closed = true
    for (const { connection } of this.#primaries.values()) connection.close()
  }

  protected known (id: string | number): Primary | undefined {
    return this.#primaries.get(id)
  }

  /** `localKey` marks a node of a Cluster, and turns the replica list's name into a key that the node holds. */
  protected add (
    id: string | number,
    source: NodeClient,
    overrides: object,
    localKey?: (name: string) => string | undefined
  ): Primary {
    const { context, listKey, indexKey } = this.#options
    const connection = new Connection(source, overrides, context)
    if (this.#closed) connection.close()
    const replicas = listKey === null
      ? null
      : new Replicas(connection, () => localKey ? localKey(listKey) : listKey, context.timeoutMs)
    const primary = new Primary(connection, replicas, localKey !== undefined, context.timeoutMs, indexKey)
    this.#primaries.set(id, primary)
    return primary
  }
}

/** For a client of one server, reached directly or through Sentinel. */
export class SingleRouter extends Router {
  readonly #client: NodeClient

  constructor (client: NodeClient, options: RouterOptions) {
    super(options)
    this.#client = client
  }

  primaries (): Primary[] {
    return [this.#primary()]
  }

  send (call: Call): Promise<Result> {
    return enqueue(this.#primary(), call)
  }

  /** Keys live in the database that the app's client has selected. While it reconnects, ioredis 5 resets `condition`. */
  #primary (): Primary {
    const db = (this.#client.prevCondition ?? this.#client.condition)?.select ?? 0
    return this.known(db) ?? this.add(db, this.#client, { db })
  }
}

/**
 * Takes the slot map from the app's Cluster client, but follows redirects itself: WAIT must go to the connection
 * that ran the script, and ioredis does not say which one that was.
 */
export class ClusterRouter extends Router {
  readonly #cluster: ClusterClient
  /** Lends its settings to a node that the app's client has no connection to. */
  readonly #template: NodeClient
  #nextRefreshMs = 0

  constructor (cluster: ClusterClient, options: RouterOptions) {
    super(options)
    this.#cluster = cluster
    this.#template = cluster.nodes()[0]!
  }

  primaries (): Primary[] {
    // Slots of one range share an array, so the first set is small.
    const addresses = new Set([...new Set(this.#cluster.slots)].flatMap(nodes => nodes?.[0] ?? []))
    return [...addresses].sort().map(address => this.#primaryAt(address))
  }

  async send (call: Call): Promise<Result> {
    let address = this.#addressOf(call.key)
    for (let redirects = 0; ; redirects++) {
      try {
        if (address === undefined) throw new StoreError("no node of the Redis Cluster serves the key's slot", false)
        return await enqueue(this.#primaryAt(address), call)
      } catch (error) {
        this.#refreshSlots()
        const [kind, , target] = (error as Error).message.split(' ')
        if ((kind !== 'MOVED' && kind !== 'ASK') || redirects === MAX_REDIRECTS) throw error
        address = this.#throughNatMap(target!)
        call.asking = kind === 'ASK'
      }
    }
  }

  #addressOf (key: string): string | undefined {
    return this.#cluster.slots[slotOf(key)]?.[0]
  }

  #primaryAt (address: string): Primary {
    const known = this.known(address)
    if (known !== undefined) return known
    const colon = address.lastIndexOf(':')
    const host = address.slice(0, colon)
    const port = Number(address.slice(colon + 1))
    const source = this.#cluster.nodes().find(({ options }) => options.host === host && options.port === port)
    return this.add(address, source ?? this.#template, { host, port }, name => this.#keyOn(address, name))
  }

  /** Every process finds the same key. There is none on a node that has no slots yet. */
  #keyOn (address: string, name: string): string | undefined {
    for (let suffix = 0; suffix < MAX_LIST_KEY_TRIES; suffix++) {
      const key = `${name}:${address}:${suffix}`
      if (this.#addressOf(key) === address) return key
    }
    return undefined
  }

  #throughNatMap (address: string): string {
    const { natMap } = this.#cluster.options
    const mapped = typeof natMap === 'function' ? natMap(address) : natMap?.[address]
    return mapped ? `${mapped.host}:${mapped.port}` : address
  }

  /** Any failure may mean that a slot has moved, and the app's client may be too idle to notice. */
  #refreshSlots (): void {
    if (performance.now() < this.#nextRefreshMs) return
    this.#nextRefreshMs = performance.now() + SLOTS_REFRESH_INTERVAL_MS
    this.#cluster.refreshSlotsCache()
  }
}

/** Claims and reads start new work, so an overloaded store turns those away. */
function enqueue ({ batcher }: Primary, call: Call): Promise<Result> {
  return call.name === 'claim' || call.name === 'read' ? batcher.offer(call) : batcher.push(call, call.text.length)
}
