/** Names a record, and the attempt that believes it owns it. */
export interface Owner {
  id: string
  token: string
  /** The owner may have a transaction from `begin` open, whose commit this call must not make fail. */
  transactional?: boolean
}

/** The lease lapses after `leaseMs`, and the record expires `ttlMs` after that. One token always gives the same `ttlMs`. */
export interface Lease extends Owner {
  leaseMs: number
  ttlMs: number
}

export interface Claim extends Lease {
  fingerprint: string
  /** How long the answer will be kept, if that is less than `ttlMs`. A store may use it to schedule its clean-up. */
  answerTtlMs?: number
}

export interface TakeOver extends Lease {
  previousToken: string
}

export interface JournalWrite extends Owner {
  text: string
}

/** The journal line of one step. */
export interface StepWrite extends JournalWrite {
  step: string
}

export interface Completion extends Owner {
  /** The fingerprint that the record was claimed with, for stores that write a record whole. */
  fingerprint: string
  /** Any Unicode text, NUL included. */
  answer: string
  ttlMs: number
}

export interface UnfinishedRecord {
  finished: false
  fingerprint: string
  token: string
  lapsed: boolean
  journal: string
}

export interface FinishedRecord {
  finished: true
  fingerprint: string
  answer: string
}

export type StoredRecord = UnfinishedRecord | FinishedRecord

export interface LapsedPage {
  ids: string[]
  /** For each of `ids`, how long ago its lease lapsed. Without it, `countUnresolved` gives no age. */
  lapsedMs?: number[]
  /** Null after the last page. */
  cursor: string | null
}

/** A key's place in the resume queue. A route has one entry for an id, with the token that scheduled it last. */
export interface ResumeEntry {
  route: string
  id: string
  token: string
}

export interface ScheduledResume extends ResumeEntry {
  /** The entry is due after this long. */
  delayMs: number
}

export interface ResumeQuery {
  route: string
  limit: number
  /** The entries that are taken are due again after this long. */
  delayMs: number
}

export interface StoreContext {
  /** The plugin stops waiting for a call after this long, so a store may drop what is still unsent. */
  timeoutMs: number
  /** For faults that belong to no call, such as a dropped idle connection. */
  onError: (error: unknown) => void
}

export interface QueryResult<Row> {
  rows: Row[]
  rowCount: number | null
  command: string
}

export interface QueryConfig {
  text: string
  values?: readonly unknown[]
  name?: string
  rowMode?: 'array'
  types?: unknown
}

export type QueryCallback<Row> = (error: Error | null, result: QueryResult<Row>) => void

export interface Transaction {
  /** As on a `pg` client, with a promise or a callback. Rows are `any` by default, as they are there. */
  query: <Row = any>(
    query: string | QueryConfig, values?: readonly unknown[] | QueryCallback<Row>, callback?: QueryCallback<Row>
  ) => Promise<QueryResult<Row>>
  /** Queues a write whose result is not needed. It commits with the answer, in the same round trip, or not at all. */
  defer: (text: string, values?: readonly unknown[]) => void
}

export type CommitResult =
  | { kind: 'committed' }
  /** The token no longer owns the record. */
  | { kind: 'fenced' }
  /** The database refused, and nothing was committed. `aborted`: an earlier statement had already failed. */
  | { kind: 'refused', aborted: boolean, error: unknown }

export interface TransactionOptions {
  /** If the handler only defers, its writes may commit in one transaction with those of other requests. */
  shareCommits: boolean
}

export interface StoreTransaction {
  query: <Row>(query: string | QueryConfig, values?: readonly unknown[]) => Promise<QueryResult<Row>>
  defer?: Transaction['defer']
  /** Commits the writes and the answer together. Rejects when the outcome is not known. */
  commit: (completion: Completion) => Promise<CommitResult>
  /** Never rejects, and may be called at any time, any number of times. */
  rollback: () => Promise<void>
}

/**
 * Every call is atomic, safe to send twice, and timed by the store's clock. An expired record is no
 * record. A write resolves to false, and changes nothing, unless its token owns the unfinished record.
 */
export interface IdempotencyStore {
  open?: (context: StoreContext) => Promise<void>
  /** The plugin calls this once after `open`. It rejects if the store cannot serve requests, as when a grant is missing. */
  verify?: () => Promise<void>
  close?: () => Promise<void>
  /** Creates the record and resolves to null, or resolves to the record that is already there. */
  claim: (claim: Claim) => Promise<StoredRecord | null>
  read: (id: string) => Promise<StoredRecord | null>
  /** Passes a record from `previousToken` to `token`, journal and all, if its lease has lapsed. */
  takeOver: (takeOver: TakeOver) => Promise<boolean>
  /** Works on a lapsed lease too. A `leaseMs` of 0 ends the lease. */
  renew: (lease: Lease) => Promise<boolean>
  /** Adds text to the end of the journal. Sent twice, it may be added twice. */
  append: (write: JournalWrite) => Promise<boolean>
  /** Finishes the record. Sent twice, it resolves to true twice; in a store with `begin`, for that token alone. */
  complete: (completion: Completion) => Promise<boolean>
  /** Deletes the record. */
  release: (owner: Owner) => Promise<boolean>
  /** One bounded page of the unfinished records whose lease has lapsed. A page may be empty. */
  listLapsed: (cursor: string | null) => Promise<LapsedPage>
  /**
   * A transaction that opens at its first query, and may be idle for `maxIdleMs`. Only a store that lives in the app's
   * own database can have one.
   */
  begin?: (maxIdleMs: number, options?: TransactionOptions) => StoreTransaction
  /**
   * One SQL statement that adds a step's line to the journal, inside whatever transaction runs it. It fails unless the
   * token owns the record and the step is not recorded yet.
   */
  recordStatement?: (write: StepWrite) => string
  /** Adds an entry to the resume queue, or replaces it. The `resume` option needs this call and the next two. */
  scheduleResume?: (resume: ScheduledResume) => Promise<void>
  /** Postpones up to `limit` due entries of a route, and resolves to them. No entry may be passed over for good. */
  takeResumes?: (query: ResumeQuery) => Promise<ResumeEntry[]>
  /** Removes an entry. It resolves to false, and changes nothing, unless the entry has this token. */
  cancelResume?: (entry: ResumeEntry) => Promise<boolean>
}
