import { aBoolean, anInteger, checkOptions, MAX_TIMER_MS } from '../../core/check-options.js'
import { StoreError, UnusableStore } from '../../core/errors.js'
import type {
  Claim, Completion, IdempotencyStore, JournalWrite, LapsedPage, Lease, Owner, ResumeEntry, ResumeQuery, ScheduledResume,
  StepWrite, StoreContext, StoredRecord, StoreTransaction, TakeOver, TransactionOptions
} from '../../core/store.js'
import { startReaper } from '../reaper.js'
import { verifyCalls } from '../verify.js'
import { findBatcher, writeBatcher } from './batches.js'
import { checkTableGrants } from './grants.js'
import { Listing } from './listing.js'
import { locateTable, prepareTable } from './migration.js'
import { NAME_RULES, type Names, namesOf, type PostgresNameOptions } from './names.js'
import { checkPool, type PostgresPool, READ_ONLY, siblingOf } from './pool.js'
import { ignore } from './pooled-client.js'
import { type Location, recordStatement } from './record-step.js'
import { ResumeQueue } from './resume-queue.js'
import { Sessions, StatementError } from './sessions.js'
import { deleteVerifiedSql, reapSideTablesSql, reapSql, templatesFor } from './statements.js'
import { Transactions } from './transactions.js'
import { IndexBuild, missingIndex } from './unfinished-index.js'

export interface PostgresStoreOptions extends PostgresNameOptions {
  /** Create and upgrade the table at start-up. Default: true. */
  migrate?: boolean
  /**
   * How many connections of its own the store opens, with the pool's settings, so that handlers cannot
   * starve it. One of them is opened only to check on a statement that is overdue. Default: 5. With 0 the store
   * shares the pool, which suits a database with one session.
   */
  connections?: number
  /** How often expired rows are deleted. Default: 5 s. With 0 this instance leaves it to others. */
  reapIntervalMs?: number
  /** How long a transactional request waits for its turn at the pool before it gets 503. Default: 10 s. */
  transactionWaitMs?: number
  /** Keep an index of the keys with no answer, so that listing and counting them reads no others. Default: false. */
  indexUnfinished?: boolean
}

const DISK_FULL = '53100'
const REAP_BATCH_ROWS = 1000
const ROWS_PER_PAGE = 5000
const EAGER_CALLS = 32
// While transactions queue for connections, sending a claim at once gains nothing, and a larger batch costs less.
const CLAIM_LINGER_MS = 10

export function postgresStore (pool: PostgresPool, options: PostgresStoreOptions = {}): IdempotencyStore {
  checkPool(pool)
  const rules = {
    ...NAME_RULES,
    migrate: aBoolean,
    indexUnfinished: aBoolean,
    connections: anInteger(0, 100),
    reapIntervalMs: anInteger(0, MAX_TIMER_MS),
    transactionWaitMs: anInteger(1, MAX_TIMER_MS)
  }
  return new PostgresStore(pool, checkOptions('postgresStore options', options, rules))
}

// Two batches of claims may be in flight, so that one which waits for a lock does not block all claims.
function batchersFor (sessions: Sessions, names: Names, transactions: Transactions) {
  const templates = templatesFor(names)
  const lingerMs = (): number => transactions.areQueuing ? CLAIM_LINGER_MS : 0
  return {
    claim: findBatcher(sessions, templates.claim, { lanes: 2, eagerCalls: EAGER_CALLS, lingerMs }),
    read: findBatcher(sessions, templates.read, { lanes: 2, eagerCalls: EAGER_CALLS }),
    takeOver: writeBatcher(sessions, templates.takeOver),
    renew: writeBatcher(sessions, templates.renew),
    append: writeBatcher(sessions, templates.append),
    renewInSideTable: writeBatcher(sessions, templates.renewInSideTable),
    appendInSideTable: writeBatcher(sessions, templates.appendInSideTable),
    complete: writeBatcher(sessions, templates.complete, { lanes: 2, eagerCalls: EAGER_CALLS }),
    release: writeBatcher(sessions, templates.release),
    purge: writeBatcher(sessions, templates.purge)
  }
}

function isFullOrReadOnly (error: StoreError): boolean {
  return error instanceof StatementError && (error.sqlState === DISK_FULL || error.sqlState === READ_ONLY)
}

function unusable (error: unknown): Error {
  return new UnusableStore(`cannot prepare the Postgres store: ${StoreError.from(error).message}`)
}

class PostgresStore implements IdempotencyStore {
  readonly #appPool: PostgresPool
  readonly #options: PostgresStoreOptions
  readonly #names: Names
  #ownPools: PostgresPool[] = []
  #context!: StoreContext
  #sessions!: Sessions
  #batchers!: ReturnType<typeof batchersFor>
  #transactions!: Transactions
  #resumes!: ResumeQueue
  #listing!: Listing
  #indexBuild: IndexBuild | undefined
  #location!: Location
  #stepsCursor = ''
  #stopReaper: (() => Promise<void>) | undefined

  constructor (pool: PostgresPool, options: PostgresStoreOptions) {
    this.#appPool = pool
    this.#options = options
    this.#names = namesOf(options)
  }

  async open (context: StoreContext): Promise<void> {
    const { migrate = true, connections = 5, reapIntervalMs = 5000, transactionWaitMs = 10_000 } = this.#options
    const appPool = this.#appPool
    const ownPool = connections === 0 ? null : siblingOf(appPool, Math.max(1, connections - 1), context.timeoutMs)
    const hasOneSession = connections === 0 && appPool.options.max === 1
    const monitorPool = hasOneSession ? null : siblingOf(appPool, 1, context.timeoutMs)
    this.#ownPools = [ownPool, monitorPool].filter(pool => pool !== null)
    this.#context = context
    const sessions = this.#sessions = new Sessions(ownPool ?? appPool, monitorPool, context)
    // With no listener, a pool that loses an idle connection ends the process.
    for (const pool of [appPool, ...this.#ownPools]) pool.on('error', context.onError)
    try {
      await prepareTable(appPool, this.#names, migrate)
      if (ownPool !== null) await sessions.prepareUnlessPooled()
      this.#location = await locateTable(sessions, this.#names)
      this.#listing = new Listing(sessions, this.#names)
      if (this.#options.indexUnfinished === true) await this.#prepareIndex(migrate, hasOneSession)
    } catch (error) {
      await this.close()
      throw unusable(error)
    }

    this.#transactions = new Transactions(appPool, sessions, this.#names, transactionWaitMs)
    this.#batchers = batchersFor(sessions, this.#names, this.#transactions)
    this.#resumes = new ResumeQueue(sessions, this.#names)
    if (reapIntervalMs > 0) this.#stopReaper = startReaper(() => this.#reapBatch(), reapIntervalMs, context.onError)
  }

  async verify (): Promise<void> {
    await checkTableGrants(this.#sessions, this.#names).catch(error => { throw unusable(error) })
    await verifyCalls(this, this.#context, isFullOrReadOnly)
    // If this fails, as it does on a read-only server, the reaper deletes the row later.
    await this.#sessions.deadlines.limit(() => this.#sessions.rows({ text: deleteVerifiedSql(this.#names) })).catch(ignore)
  }

  async close (): Promise<void> {
    const { onError } = this.#context
    this.#sessions.close()
    this.#indexBuild?.detach()
    await this.#stopReaper?.()
    const ending = Promise.all(this.#ownPools.splice(0).map(pool => pool.end()))
    await this.#sessions.deadlines.limit(() => ending).catch(onError)
    this.#appPool.off('error', onError)
  }

  async claim (claim: Claim): Promise<StoredRecord | null> {
    if (this.#appPool.ending) throw new StoreError('the app has ended its Postgres pool', false)
    const found = await this.#batchers.claim.offer(claim)
    if (found === 'expired') await this.#batchers.purge.push(claim, 0)
    else if (found === null || found.finished) return found
    // Only an unfinished record has rows in the side tables. Reading them separately keeps the claim's statement fast.
    return await this.read(claim.id) ?? this.claim(claim)
  }

  async read (id: string): Promise<StoredRecord | null> {
    const found = await this.#batchers.read.offer({ id })
    return found === 'expired' ? null : found
  }

  takeOver (takeOver: TakeOver): Promise<boolean> { return this.#batchers.takeOver.push(takeOver, 0) }

  async renew (lease: Lease): Promise<boolean> {
    const usesSideTable = lease.transactional === true && lease.leaseMs > 0
    if (usesSideTable && await this.#batchers.renewInSideTable.push(lease, 0)) return true
    return this.#batchers.renew.push(lease, 0)
  }

  append (write: JournalWrite): Promise<boolean> {
    const batcher = write.transactional === true ? this.#batchers.appendInSideTable : this.#batchers.append
    return batcher.push(write, write.text.length)
  }

  recordStatement (write: StepWrite): string { return recordStatement(this.#names, this.#location, write) }

  complete (completion: Completion): Promise<boolean> {
    return this.#batchers.complete.push(completion, completion.answer.length)
  }

  release (owner: Owner): Promise<boolean> { return this.#batchers.release.push(owner, 0) }

  listLapsed (cursor: string | null): Promise<LapsedPage> { return this.#listing.page(cursor) }

  scheduleResume (resume: ScheduledResume): Promise<void> { return this.#resumes.schedule(resume) }
  takeResumes (query: ResumeQuery): Promise<ResumeEntry[]> { return this.#resumes.take(query) }
  cancelResume (entry: ResumeEntry): Promise<boolean> { return this.#resumes.cancel(entry) }

  begin (maxIdleMs: number, options?: TransactionOptions): StoreTransaction {
    return this.#transactions.begin(maxIdleMs, options)
  }

  /** A missing index is logged and does not stop start-up, because listings are only slower without it. */
  async #prepareIndex (migrate: boolean, hasOneSession: boolean): Promise<void> {
    const { deadlines } = this.#sessions
    const { onError, timeoutMs } = this.#context
    if (await deadlines.limit(() => this.#listing.hasIndex())) return
    if (!migrate) return onError(missingIndex(this.#names, '"migrate" is off'))

    const pool = hasOneSession ? this.#appPool : siblingOf(this.#appPool, 1, timeoutMs)
    const { ended } = this.#indexBuild = new IndexBuild(pool, this.#names, deadlines, onError)
    if (hasOneSession) return ended
    pool.on('error', onError)
    // A small table has its index before the first request, and a large one does not hold up start-up.
    await deadlines.limit(() => ended.then(() => pool.end())).catch(ignore)
  }

  /** Resolves to true if a batch was full, so that more rows may be due. */
  async #reapBatch (): Promise<boolean> {
    if (this.#options.indexUnfinished === true) await this.#listing.cleanUpIndex()
    const [row] = await this.#sessions.rows<[string]>({ text: reapSql(this.#names, REAP_BATCH_ROWS) })
    const text = reapSideTablesSql(this.#names, ROWS_PER_PAGE)
    const [side] = await this.#sessions.rows<[deleted: string, cursor: string]>({ text, values: [this.#stepsCursor] })
    this.#stepsCursor = side![1]
    return Math.max(Number(row![0]), Number(side![0]), await this.#resumes.reap(REAP_BATCH_ROWS)) >= REAP_BATCH_ROWS
  }
}
