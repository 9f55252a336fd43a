import { setImmediate as nextTurn } from 'node:timers/promises'
import { anInteger, checkOptions } from '../core/check-options.js'
import { StoreError } from '../core/errors.js'
import type {
  Claim, Completion, IdempotencyStore, JournalWrite, LapsedPage, Lease, Owner, ResumeEntry, ResumeQuery, ScheduledResume,
  StoredRecord, TakeOver
} from '../core/store.js'

export interface MemoryStoreOptions {
  /** Default: 100,000. */
  maxRecords?: number
  /** Of answers and step results. Default: 256 MiB. */
  maxBytes?: number
}

interface Entry {
  fingerprint: string
  token: string
  journal: string
  answer: string | null
  bytes: number
  leaseUntilMs: number
  expiresAtMs: number
}

// Sweeps are spaced by the store's size, which holds them to a few percent of the process's time.
const RECORDS_SWEPT_PER_MS = 1000

/** Records in this process's memory: for tests and development, since a restart forgets them. */
export function memoryStore (options: MemoryStoreOptions = {}): IdempotencyStore {
  const { maxRecords = 100_000, maxBytes = 256 * 1024 * 1024 } =
    checkOptions('memoryStore options', options, { maxRecords: anInteger(1, 16_000_000), maxBytes: anInteger(1) })
  return new MemoryStore(maxRecords, maxBytes)
}

class MemoryStore implements IdempotencyStore {
  readonly #entries = new Map<string, Entry>()
  /** The resume queue, by route and then by id. An entry that changes moves to the end. */
  readonly #resumes = new Map<string, Map<string, { token: string, dueAtMs: number }>>()
  readonly #maxRecords: number
  readonly #maxBytes: number
  #bytes = 0
  #firstExpiryMs = Infinity
  #noSweepBeforeMs = 0

  constructor (maxRecords: number, maxBytes: number) {
    this.#maxRecords = maxRecords
    this.#maxBytes = maxBytes
  }

  async claim (claim: Claim): Promise<StoredRecord | null> {
    const nowMs = performance.now()
    const found = this.#find(claim.id, nowMs)
    if (found !== undefined) return toRecord(found, nowMs)

    if (nowMs >= this.#firstExpiryMs && nowMs >= this.#noSweepBeforeMs) this.#sweep(nowMs)
    // Only claims are refused: work that has been admitted can always be finished.
    if (this.#entries.size >= this.#maxRecords) {
      throw new StoreError(`the memory store is full (maxRecords is ${this.#maxRecords})`, false)
    }
    if (this.#bytes >= this.#maxBytes) {
      throw new StoreError(`the memory store is full (maxBytes is ${this.#maxBytes})`, false)
    }

    const { fingerprint, token } = claim
    const entry: Entry = {
      fingerprint, token, journal: '', answer: null, bytes: 0, leaseUntilMs: 0, expiresAtMs: 0
    }
    this.#setTimes(entry, nowMs, claim.leaseMs, claim.ttlMs)
    this.#entries.set(claim.id, entry)
    return null
  }

  async read (id: string): Promise<StoredRecord | null> {
    const nowMs = performance.now()
    const found = this.#find(id, nowMs)
    return found === undefined ? null : toRecord(found, nowMs)
  }

  async takeOver (takeOver: TakeOver): Promise<boolean> {
    const entry = this.#owned({ id: takeOver.id, token: takeOver.previousToken })
    if (entry !== undefined && entry.leaseUntilMs <= performance.now()) entry.token = takeOver.token
    return this.renew(takeOver)
  }

  async renew (lease: Lease): Promise<boolean> {
    const entry = this.#owned(lease)
    if (entry !== undefined) this.#setTimes(entry, performance.now(), lease.leaseMs, lease.ttlMs)
    return entry !== undefined
  }

  async append (write: JournalWrite): Promise<boolean> {
    const entry = this.#owned(write)
    if (entry === undefined) return false
    entry.journal += write.text
    this.#resize(entry, entry.bytes + Buffer.byteLength(write.text))
    return true
  }

  async complete ({ id, token, answer, ttlMs }: Completion): Promise<boolean> {
    const nowMs = performance.now()
    const entry = this.#find(id, nowMs)
    if (entry?.token !== token) return false
    if (entry.answer !== null) return true
    entry.answer = answer
    entry.journal = ''
    this.#resize(entry, Buffer.byteLength(answer))
    this.#setTimes(entry, nowMs, 0, ttlMs)
    return true
  }

  async release (owner: Owner): Promise<boolean> {
    const entry = this.#owned(owner)
    if (entry !== undefined) this.#delete(owner.id, entry)
    return entry !== undefined
  }

  async listLapsed (): Promise<LapsedPage> {
    const nowMs = performance.now()
    const ids: string[] = []
    const lapsedMs: number[] = []
    for (const [id, { answer, leaseUntilMs, expiresAtMs }] of this.#entries) {
      if (answer !== null || leaseUntilMs > nowMs || expiresAtMs <= nowMs) continue
      ids.push(id)
      lapsedMs.push(Math.floor(nowMs - leaseUntilMs))
    }
    return { ids, lapsedMs, cursor: null }
  }

  async scheduleResume (resume: ScheduledResume): Promise<void> {
    this.#schedule(resume, resume.delayMs)
  }

  async takeResumes ({ route, limit, delayMs }: ResumeQuery): Promise<ResumeEntry[]> {
    // Without this, draining a long queue would never let the event loop serve a request.
    await nextTurn()
    const nowMs = performance.now()
    const due: ResumeEntry[] = []
    for (const [id, { token, dueAtMs }] of this.#resumes.get(route) ?? []) {
      if (dueAtMs <= nowMs && due.push({ route, id, token }) === limit) break
    }
    for (const entry of due) this.#schedule(entry, delayMs)
    return due
  }

  async cancelResume ({ route, id, token }: ResumeEntry): Promise<boolean> {
    const queue = this.#resumes.get(route)
    return queue?.get(id)?.token === token && queue.delete(id)
  }

  #schedule ({ route, id, token }: ResumeEntry, delayMs: number): void {
    const queue = this.#resumes.get(route) ?? new Map()
    queue.delete(id)
    this.#resumes.set(route, queue.set(id, { token, dueAtMs: performance.now() + delayMs }))
  }

  #find (id: string, nowMs: number): Entry | undefined {
    const entry = this.#entries.get(id)
    if (entry === undefined || entry.expiresAtMs > nowMs) return entry
    this.#delete(id, entry)
    return undefined
  }

  #owned ({ id, token }: Owner): Entry | undefined {
    const entry = this.#find(id, performance.now())
    return entry?.token === token && entry.answer === null ? entry : undefined
  }

  #setTimes (entry: Entry, nowMs: number, leaseMs: number, ttlMs: number): void {
    entry.leaseUntilMs = nowMs + leaseMs
    entry.expiresAtMs = entry.leaseUntilMs + ttlMs
    this.#firstExpiryMs = Math.min(this.#firstExpiryMs, entry.expiresAtMs)
  }

  #resize (entry: Entry, bytes: number): void {
    this.#bytes += bytes - entry.bytes
    entry.bytes = bytes
  }

  #delete (id: string, entry: Entry): void {
    this.#entries.delete(id)
    this.#bytes -= entry.bytes
  }

  #sweep (nowMs: number): void {
    this.#firstExpiryMs = Infinity
    for (const [id, entry] of this.#entries) {
      if (entry.expiresAtMs <= nowMs) this.#delete(id, entry)
      else this.#firstExpiryMs = Math.min(this.#firstExpiryMs, entry.expiresAtMs)
    }
    this.#noSweepBeforeMs = nowMs + this.#entries.size / RECORDS_SWEPT_PER_MS
  }
}

function toRecord ({ fingerprint, token, journal, answer, leaseUntilMs }: Entry, nowMs: number): StoredRecord {
  return answer === null
    ? { finished: false, fingerprint, token, journal, lapsed: leaseUntilMs <= nowMs }
    : { finished: true, fingerprint, answer }
}
