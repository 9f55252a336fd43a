import { aBoolean, anInteger, checkOptions, MAX_TIMER_MS } from '../../core/check-options.js'
import { InvalidOption, StoreError, UnusableStore } from '../../core/errors.js'
import type {
  Claim, Completion, IdempotencyStore, JournalWrite, LapsedPage, Lease, Owner, StoreContext, StoredRecord, StoreTransaction, TakeOver
} from '../../core/store.js'
import { findBatcher, writeBatcher } from './batches.js'
import { prepareTable } from './migration.js'
import { NAME_RULES, type Names, namesOf, type PostgresNameOptions } from './names.js'
import { type PostgresPool, siblingOf } from './pool.js'
import { REAP_BATCH_ROWS, startReaper } from './reaper.js'
import { Seats } from './seats.js'
import { Sessions } from './sessions.js'
import { listLapsedSql, reapSql, templatesFor } from './statements.js'
import { PostgresTransaction } from './transaction.js'

export interface PostgresStoreOptions extends PostgresNameOptions {
  /** Create and upgrade the table at start-up. Default: true. */
  migrate?: boolean
  /**
   * How many connections of its own the store opens, with the pool's settings, so that handlers cannot
   * starve it. Default: 4. With 0 it shares the pool, which suits a database with one session.
   */
  connections?: number
  /** How often expired rows are deleted. Default: 5 s. With 0 this instance leaves it to others. */
  reapIntervalMs?: number
}

const ROWS_PER_LISTED_PAGE = 5000
const EAGER_CALLS = 32
// While transactions queue for connections, a claim gains nothing by going at once, and costs less in company.
const CLAIM_SLACK_MS = 3

export function postgresStore (pool: PostgresPool, options: PostgresStoreOptions = {}): IdempotencyStore {
  if (typeof pool?.connect !== 'function' || typeof pool.options?.max !== 'number') {
    throw new InvalidOption('postgresStore takes a pg Pool, such as fastify.pg.pool')
  }
  const rules = { ...NAME_RULES, migrate: aBoolean, connections: anInteger(0, 100), reapIntervalMs: anInteger(0, MAX_TIMER_MS) }
  return new PostgresStore(pool, checkOptions('postgresStore options', options, rules))
}

// Two batches of claims may be out, so that one which waits for a lock holds up no other.
function batchersFor (sessions: Sessions, names: Names, seats: Seats) {
  const templates = templatesFor(names)
  return {
    claim: findBatcher(sessions, templates.claim, { lanes: 2, eagerCalls: EAGER_CALLS, slackMs: () => seats.isCrowded ? CLAIM_SLACK_MS : 0 }),
    read: findBatcher(sessions, templates.read),
    takeOver: writeBatcher(sessions, templates.takeOver),
    renew: writeBatcher(sessions, templates.renew),
    append: writeBatcher(sessions, templates.append),
    complete: writeBatcher(sessions, templates.complete, { lanes: 2, eagerCalls: EAGER_CALLS }),
    release: writeBatcher(sessions, templates.release),
    purge: writeBatcher(sessions, templates.purge)
  }
}

class PostgresStore implements IdempotencyStore {
  readonly #appPool: PostgresPool
  readonly #options: PostgresStoreOptions
  readonly #names: Names
  #pool!: PostgresPool
  #onError!: (error: unknown) => void
  #sessions!: Sessions
  #batchers!: ReturnType<typeof batchersFor>
  #stopReaper: (() => Promise<void>) | undefined

  constructor (pool: PostgresPool, options: PostgresStoreOptions) {
    this.#appPool = pool
    this.#options = options
    this.#names = namesOf(options)
  }

  async open ({ timeoutMs, onError }: StoreContext): Promise<void> {
    const { migrate = true, connections = 4, reapIntervalMs = 5000 } = this.#options
    this.#onError = onError
    this.#pool = connections === 0 ? this.#appPool : siblingOf(this.#appPool, connections, timeoutMs)
    this.#sessions = new Sessions(this.#pool, timeoutMs)
    // With no listener, a pool that loses an idle connection ends the process.
    for (const pool of new Set([this.#appPool, this.#pool])) pool.on('error', onError)
    try {
      await prepareTable(this.#appPool, this.#names, migrate)
      if (connections > 0) await this.#sessions.prepareUnlessPooled()
    } catch (error) {
      await this.close()
      throw new UnusableStore(`cannot prepare the Postgres store: ${StoreError.from(error).message}`)
    }

    this.#batchers = batchersFor(this.#sessions, this.#names, Seats.of(this.#appPool))
    if (reapIntervalMs > 0) this.#stopReaper = startReaper(() => this.#reapBatch(), reapIntervalMs, onError)
  }

  async close (): Promise<void> {
    const { deadlines } = this.#sessions
    await this.#stopReaper?.()
    if (this.#pool !== this.#appPool) await deadlines.limit(() => this.#pool.end()).catch(this.#onError)
    this.#appPool.off('error', this.#onError)
    deadlines.close()
  }

  async claim (claim: Claim): Promise<StoredRecord | null> {
    if (this.#appPool.ending) throw new StoreError('the app has ended its Postgres pool', false)
    const found = await this.#batchers.claim.offer(claim)
    if (found !== 'expired') return found
    await this.#batchers.purge.push(claim, 0)
    return this.claim(claim)
  }

  async read (id: string): Promise<StoredRecord | null> {
    const found = await this.#batchers.read.offer({ id })
    return found === 'expired' ? null : found
  }

  takeOver (takeOver: TakeOver): Promise<boolean> { return this.#batchers.takeOver.push(takeOver, 0) }
  renew (lease: Lease): Promise<boolean> { return this.#batchers.renew.push(lease, 0) }
  append (write: JournalWrite): Promise<boolean> { return this.#batchers.append.push(write, write.text.length) }
  complete (completion: Completion): Promise<boolean> { return this.#batchers.complete.push(completion, completion.answer.length) }
  release (owner: Owner): Promise<boolean> { return this.#batchers.release.push(owner, 0) }

  async listLapsed (cursor: string | null): Promise<LapsedPage> {
    const text = listLapsedSql(this.#names, ROWS_PER_LISTED_PAGE)
    const rows = await this.#sessions.rows<[id: string, lapsed: string, last: string]>({ text, values: [cursor ?? ''] })
    return {
      ids: rows.filter(([, lapsed]) => lapsed === 'true').map(([id]) => id),
      cursor: rows.find(([, , last]) => last === 'true')?.[0] ?? null
    }
  }

  begin (maxIdleMs: number): StoreTransaction {
    return new PostgresTransaction(this.#appPool, this.#sessions.deadlines, this.#names, maxIdleMs)
  }

  async #reapBatch (): Promise<number> {
    const [row] = await this.#sessions.rows<[string]>({ text: reapSql(this.#names, REAP_BATCH_ROWS) })
    return Number(row?.[0])
  }
}
