import { Deadlines } from './deadlines.js'
import type { Claim, Completion, IdempotencyStore, JournalWrite, LapsedPage, Lease, Owner, StoredRecord, TakeOver } from './store.js'

/** A store whose every call ends within `timeoutMs`, and fails with nothing but a `StoreError`. */
export class TimedStore extends Deadlines {
  readonly #store: IdempotencyStore

  constructor (store: IdempotencyStore, timeoutMs: number) {
    super(timeoutMs)
    this.#store = store
  }

  claim (claim: Claim): Promise<StoredRecord | null> { return this.limit(() => this.#store.claim(claim)) }
  read (id: string): Promise<StoredRecord | null> { return this.limit(() => this.#store.read(id)) }
  takeOver (takeOver: TakeOver): Promise<boolean> { return this.limit(() => this.#store.takeOver(takeOver)) }
  renew (lease: Lease): Promise<boolean> { return this.limit(() => this.#store.renew(lease)) }
  append (write: JournalWrite): Promise<boolean> { return this.limit(() => this.#store.append(write)) }
  complete (completion: Completion): Promise<boolean> { return this.limit(() => this.#store.complete(completion)) }
  release (owner: Owner): Promise<boolean> { return this.limit(() => this.#store.release(owner)) }
  listLapsed (cursor: string | null): Promise<LapsedPage> { return this.limit(() => this.#store.listLapsed(cursor)) }
}
