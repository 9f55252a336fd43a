// On a route with `resume`, an attempt saves its request before its first step, and keeps the key in the store's resume
// queue until it has an answer. The queue only says when to look at a key. The journal says whether to resume it.
import { deserialize, serialize } from 'node:v8'
import { isPlain } from './canonical.js'
import { Misuse } from './errors.js'
import { type Journal, requestLine, resumableLine } from './journal.js'
import type { Claim, ResumeEntry } from './store.js'
import type { TimedStore } from './timed-store.js'

/** Any JSON body within Fastify's default `bodyLimit` of 1 MiB fits. At worst, a digit and its comma take nine bytes. */
export const MAX_SAVED_REQUEST_BYTES = 5 * 1024 * 1024
export const MAX_RESUMES = 10

const MAX_FIRST_DELAY_MS = 1000

/** What `resume` gets. The members are as they were after validation, before the handler could change them. */
export interface ResumedRequest<Body = any, Params = any, Query = any> {
  body: Body
  params: Params
  query: Query
  /** What the route's `scope` gave, as text. It is undefined on a route without `scope`. */
  scope: string | undefined
}

/**
 * Returns null for a request that is too large. This uses a structured clone and not JSON, because a parser or
 * validator may have produced a Buffer, a date or a bigint.
 */
export function encodeRequest (request: ResumedRequest): string | null {
  assertOnlyData(request)
  const bytes = serialize(request)
  return bytes.length > MAX_SAVED_REQUEST_BYTES ? null : bytes.toString('base64')
}

/** A clone would drop an instance's methods and private fields without an error, and `resume` would get the rest. */
function assertOnlyData (request: ResumedRequest): void {
  // The loop also visits what it adds to the set, each object once.
  const objects = new Set<object>([request])
  for (const object of objects) {
    for (const member of membersOf(object)) {
      if (typeof member === 'function' || typeof member === 'symbol') throw cannotSave(`a ${typeof member}`)
      if (typeof member === 'object' && member !== null) objects.add(member)
    }
  }
}

function membersOf (object: object): Iterable<unknown> {
  if (Array.isArray(object) || object instanceof Map || object instanceof Set) return object
  if (isPlain(object)) return Object.values(object)
  if (object instanceof Date || object instanceof ArrayBuffer || ArrayBuffer.isView(object)) return []
  throw cannotSave(`an instance of ${object.constructor?.name ?? 'a class'}`)
}

function cannotSave (what: string): Error {
  return new Misuse(`"resume" cannot save this request, because it holds ${what}. Keep only plain data in it`)
}

export function decodeRequest (encoded: string): ResumedRequest {
  return deserialize(Buffer.from(encoded, 'base64')) as ResumedRequest
}

/** One attempt's writes for `resume`. */
export class SavedRequest {
  /** Whether the key will be resumed if this attempt fails. */
  isResumable: boolean
  hasTriedToSave = false
  readonly #store: TimedStore
  readonly #claim: Claim
  readonly #entry: ResumeEntry
  readonly #resumes: number
  /** The journal lines that make the key resumable, or nothing if it is already. */
  readonly #lines: string
  #saving: Promise<boolean> | null = null

  /** `journal` is what earlier attempts recorded. If one of them saved the request, theirs is kept. */
  constructor (store: TimedStore, claim: Claim, route: string, request: string, journal: Journal | null) {
    this.isResumable = journal?.isResumable === true
    this.#store = store
    this.#claim = claim
    this.#entry = { route, id: claim.id, token: claim.token }
    this.#resumes = journal?.resumedBy.size ?? 0
    const unsaved = journal?.request === undefined ? requestLine(request) : ''
    this.#lines = this.isResumable ? '' : unsaved + resumableLine(journal?.stoppedBy.size ?? 0)
  }

  /** Resolves to false if the attempt no longer owns its key. If it rejects, the step must not begin. */
  save (): Promise<boolean> {
    return (this.#saving ??= this.#write().catch(error => {
      this.#saving = null
      throw error
    }))
  }

  /** Says when to look at a key that is about to be left without an answer. It never rejects. */
  async beforeLeaving (isRefusal: boolean): Promise<void> {
    if (!this.isResumable) return
    // The delay is set while the lease still holds, so that no instance can resume the key sooner.
    const isLast = isRefusal || this.#resumes >= MAX_RESUMES
    const delayMs = isLast ? 0 : Math.min(MAX_FIRST_DELAY_MS, this.#claim.leaseMs / 10) * 2 ** this.#resumes
    // If this fails, the key still has its earlier place in the queue.
    await this.#store.scheduleResume({ ...this.#entry, delayMs }).catch(() => {})
  }

  /** The answer is stored. If this write fails, the next instance that looks at the key removes it from the queue. */
  onAnswer (): void {
    if (this.isResumable) this.#store.cancelResume(this.#entry).catch(() => {})
  }

  // The journal is written first, because an instance removes a queued key whose journal has no request.
  async #write (): Promise<boolean> {
    const { id, token, transactional, fingerprint, leaseMs } = this.#claim
    const text = this.#lines
    this.hasTriedToSave = true
    if (text !== '' && !await this.#store.append({ id, token, transactional, fingerprint, text })) return false
    await this.#store.scheduleResume({ ...this.#entry, delayMs: leaseMs })
    return (this.isResumable = true)
  }
}
