import { Deadlines } from './deadlines.js'
import { Misuse, StoreError } from './errors.js'
import { releaseLine } from './journal.js'
import type { Exit } from './outcome.js'
import type { Policy } from './policy.js'
import type {
  Claim, Completion, IdempotencyStore, JournalWrite, LapsedPage, Lease, ResumeEntry, ResumeQuery, ScheduledResume,
  StepWrite, StoredRecord, StoreTransaction, TakeOver
} from './store.js'

/** What a ciphertext is bound to. An id can be used again, but then with another fingerprint. */
export type RecordName = Pick<Claim, 'id' | 'fingerprint'>

/** The store as the core calls it: every call ends within `timeoutMs`, and fails only with a `StoreError`. */
export class TimedStore extends Deadlines {
  readonly #store: IdempotencyStore

  constructor (store: IdempotencyStore, timeoutMs: number) {
    super(timeoutMs)
    this.#store = store
  }

  claim (claim: Claim): Promise<StoredRecord | null> { return this.limit(() => this.#store.claim(claim)) }
  takeOver (takeOver: TakeOver): Promise<boolean> { return this.limit(() => this.#store.takeOver(takeOver)) }
  renew (lease: Lease): Promise<boolean> { return this.limit(() => this.#store.renew(lease)) }
  append (write: JournalWrite & RecordName): Promise<boolean> { return this.limit(() => this.#store.append(write)) }
  complete (completion: Completion): Promise<boolean> { return this.limit(() => this.#store.complete(completion)) }
  listLapsed (cursor: string | null): Promise<LapsedPage> { return this.limit(() => this.#store.listLapsed(cursor)) }
  scheduleResume (resume: ScheduledResume): Promise<void> { return this.limit(() => this.#store.scheduleResume!(resume)) }
  takeResumes (query: ResumeQuery): Promise<ResumeEntry[]> { return this.limit(() => this.#store.takeResumes!(query)) }
  cancelResume (entry: ResumeEntry): Promise<boolean> { return this.limit(() => this.#store.cancelResume!(entry)) }

  begin ({ maxProcessingMs, shareCommits }: Policy): StoreTransaction {
    return this.#store.begin!(maxProcessingMs, { shareCommits })
  }

  recordStatement (write: StepWrite & RecordName): string {
    if (this.#store.recordStatement !== undefined) return this.#store.recordStatement(write)
    throw new Misuse('record() needs the Postgres store, in the database that your transaction writes to')
  }

  read (id: string): Promise<StoredRecord | null> { return this.readAsStored(id) }

  /** `read` is this call followed by `decrypt`. */
  readAsStored (id: string): Promise<StoredRecord | null> {
    return this.limit(() => this.#store.read(id)).catch((error: StoreError) => {
      throw error.mayHaveApplied ? new StoreError(error.message, false) : error
    })
  }

  decrypt (_id: string, record: StoredRecord): StoredRecord { return record }

  /** Leaves a key that has no answer. It resolves to false if the token does not own an unfinished record. */
  async leave (claim: Claim, exit: Exit, unsavedLines: string = ''): Promise<boolean> {
    if (exit === 'delete') return this.limit(() => this.#store.release(claim))
    const { id, token, fingerprint, ttlMs } = claim
    const text = unsavedLines + (exit === 'release' ? releaseLine(token) : '')
    if (text !== '' && !await this.append({ id, token, fingerprint, text })) return false
    return this.renew({ id, token, leaseMs: 0, ttlMs })
  }
}
