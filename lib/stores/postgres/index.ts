import { aBoolean, anInteger, checkOptions, MAX_TIMER_MS } from '../../core/check-options.js'
import { Deadlines } from '../../core/deadlines.js'
import { InvalidOption, StoreError } from '../../core/errors.js'
import type {
  Claim, Completion, IdempotencyStore, JournalWrite, LapsedPage, Lease, Owner, StoreContext, StoredRecord, StoreTransaction, TakeOver
} from '../../core/store.js'
import { Batcher } from '../batcher.js'
import { type Call, type Result, sendBatch } from './batch.js'
import { queryRows } from './loan.js'
import { prepareTable } from './migration.js'
import { NAME_RULES, type Names, namesOf, type PostgresNameOptions } from './names.js'
import { type PostgresPool, siblingOf } from './pool.js'
import { REAP_BATCH_ROWS, startReaper } from './reaper.js'
import { PostgresTransaction } from './transaction.js'

export interface PostgresStoreOptions extends PostgresNameOptions {
  /** Create and upgrade the table at start-up. Default: true. */
  migrate?: boolean
  /**
   * How many connections of its own the store opens, with the pool's settings, so that handlers cannot
   * starve it. Default: 3. With 0 it shares the pool, which suits a database with one session.
   */
  connections?: number
  /** How often expired rows are deleted. Default: 5 s. With 0 this instance leaves it to others. */
  reapIntervalMs?: number
}

const MAX_BATCH_CALLS = 256
const ROWS_PER_LISTED_PAGE = 5000

export function postgresStore (pool: PostgresPool, options: PostgresStoreOptions = {}): IdempotencyStore {
  if (typeof pool?.connect !== 'function' || typeof pool.options?.max !== 'number') {
    throw new InvalidOption('postgresStore takes a pg Pool, such as fastify.pg.pool')
  }
  const rules = { ...NAME_RULES, migrate: aBoolean, connections: anInteger(0, 100), reapIntervalMs: anInteger(0, MAX_TIMER_MS) }
  return new PostgresStore(pool, checkOptions('postgresStore options', options, rules))
}

class PostgresStore implements IdempotencyStore {
  readonly #appPool: PostgresPool
  readonly #options: PostgresStoreOptions
  readonly #names: Names
  #pool!: PostgresPool
  #onError!: (error: unknown) => void
  #deadlines!: Deadlines
  #batcher!: Batcher<Call, Result>
  #stopReaper: (() => Promise<void>) | undefined

  constructor (pool: PostgresPool, options: PostgresStoreOptions) {
    this.#appPool = pool
    this.#options = options
    this.#names = namesOf(options)
  }

  async open ({ timeoutMs, onError }: StoreContext): Promise<void> {
    const { migrate = true, connections = 3, reapIntervalMs = 5000 } = this.#options
    this.#onError = onError
    this.#deadlines = new Deadlines(timeoutMs)
    this.#pool = connections === 0 ? this.#appPool : siblingOf(this.#appPool, connections, timeoutMs)
    // With no listener, a pool that loses an idle connection ends the process.
    for (const pool of new Set([this.#appPool, this.#pool])) pool.on('error', onError)
    try {
      await prepareTable(this.#appPool, this.#names, migrate)
    } catch (error) {
      await this.close()
      throw error
    }

    // One connection is left for the reaper and for listings.
    const lanes = Math.max(1, connections - 1)
    this.#batcher = new Batcher({ lanes, maxBatchCalls: MAX_BATCH_CALLS, timeoutMs, recordOf: call => call.id, send: calls => this.#send(calls) })
    if (reapIntervalMs > 0) this.#stopReaper = startReaper(() => this.#reapBatch(), reapIntervalMs, onError)
  }

  async close (): Promise<void> {
    await this.#stopReaper?.()
    if (this.#pool !== this.#appPool) await this.#deadlines.limit(() => this.#pool.end()).catch(this.#onError)
    this.#appPool.off('error', this.#onError)
    this.#deadlines.close()
  }

  async claim (claim: Claim): Promise<StoredRecord | null> {
    const { id, token, fingerprint, leaseMs, ttlMs } = claim
    const found = await this.#batcher.offer({ kind: 'claim', id, token, detail: fingerprint, leaseMs, ttlMs })
    if (found !== 'expired') return found as StoredRecord | null
    await this.#write('purge', claim)
    return this.claim(claim)
  }

  async read (id: string): Promise<StoredRecord | null> {
    const found = await this.#batcher.offer({ kind: 'read', id, token: '', detail: '', leaseMs: 0, ttlMs: 0 })
    return found === 'expired' ? null : found as StoredRecord | null
  }

  takeOver (takeOver: TakeOver): Promise<boolean> {
    return this.#write('takeOver', takeOver, takeOver.previousToken, takeOver.leaseMs, takeOver.ttlMs)
  }

  renew (lease: Lease): Promise<boolean> {
    return this.#write('renew', lease, '', lease.leaseMs, lease.ttlMs)
  }

  append (write: JournalWrite): Promise<boolean> {
    return this.#write('append', write, write.text)
  }

  complete (completion: Completion): Promise<boolean> {
    return this.#write('complete', completion, completion.answer, 0, completion.ttlMs)
  }

  release (owner: Owner): Promise<boolean> {
    return this.#write('release', owner)
  }

  // An index of unfinished rows would cost every request a write, so this rare call walks the primary key.
  async listLapsed (cursor: string | null): Promise<LapsedPage> {
    const rows = await queryRows<[id: string, lapsed: string, last: string]>(this.#pool, this.#deadlines, `
      SELECT id, lapsed::text, (n = ${ROWS_PER_LISTED_PAGE})::text FROM (
        SELECT id, answer IS NULL AND lease_until <= now() AND expires_at > now() AS lapsed, row_number() OVER (ORDER BY id) AS n
        FROM ${this.#names.table} WHERE id > $1 ORDER BY id LIMIT ${ROWS_PER_LISTED_PAGE}
      ) page WHERE lapsed OR n = ${ROWS_PER_LISTED_PAGE}`, [cursor ?? ''])
    return {
      ids: rows.filter(([, lapsed]) => lapsed === 'true').map(([id]) => id),
      cursor: rows.find(([, , last]) => last === 'true')?.[0] ?? null
    }
  }

  begin (maxIdleMs: number): StoreTransaction {
    return new PostgresTransaction(this.#appPool, this.#deadlines, this.#names, maxIdleMs)
  }

  #write (kind: Call['kind'], { id, token }: Owner, detail: string = '', leaseMs: number = 0, ttlMs: number = 0): Promise<boolean> {
    return this.#batcher.push({ kind, id, token, detail, leaseMs, ttlMs }, detail.length) as Promise<boolean>
  }

  #send (calls: Call[]): ReturnType<typeof sendBatch> {
    if (this.#appPool.ending) throw new StoreError('the app has ended its Postgres pool', false)
    return sendBatch(this.#pool, this.#deadlines, this.#names, calls)
  }

  async #reapBatch (): Promise<number> {
    const [row] = await queryRows<[string]>(this.#pool, this.#deadlines, `SELECT ${this.#names.reap}(${REAP_BATCH_ROWS})`)
    return Number(row?.[0])
  }
}
