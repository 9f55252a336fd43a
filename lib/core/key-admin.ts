import { answerFrom, decodeAnswer, encodeAnswer, type KnownAnswer } from './answer.js'
import type { Engine } from './engine.js'
import { Misuse, UnreadableRecord } from './errors.js'
import { assertKnownFormat, operationIdOf, type Origin, originOf } from './fingerprint.js'
import { checkScope, keyOf, recordId, runId } from './identity.js'
import { parseJournal, resultOf } from './journal.js'
import { checkKey } from './key.js'
import type { Policy } from './policy.js'
import type { UnfinishedState } from './record.js'
import type { Claim, IdempotencyStore, StoredRecord } from './store.js'
import { type CountOptions, countUnresolved, lapsedPages, type UnresolvedCount } from './unresolved-count.js'

/**
 * A key without the header's quotes, with the caller's scope if it has one, and with `name` if `run` made it.
 * An `id` from a listing stands for all three.
 */
export type KeyReference =
  | { key: string | number | bigint, scope?: string | number | bigint | null, name?: string }
  | { id: string }

/** `method`, `route`, `startedAt` and `stepResults` are there for a key with no answer, unless its record has format 1. */
export interface KeyReport extends Partial<Origin> {
  /** The record's name in the store. */
  id: string
  key: string
  /** An `unreadable` record is damaged, or no encryption key opens it. Its steps and answer are not known. */
  state: UnfinishedState | 'completed' | 'unreadable'
  /** Why the record is unreadable. */
  cause?: string
  operationId: string
  /** The recorded steps of an unfinished request. */
  steps: string[]
  /** What each of those steps returned, by its name. */
  stepResults?: Record<string, unknown>
  /** The status of a completed request's answer, if that was kept. */
  statusCode?: number
}

export interface SettleOptions {
  /** How long the answer is kept. Default: the plugin's `ttlMs`. */
  ttlMs?: number
}

/** When nothing was changed, `state` says why. */
export type OperatorResult =
  | { changed: true }
  | { changed: false, state: 'missing' | 'running' | 'completed' }

/** The operator's tools. None of them changes a key whose owner holds a lease, or whose record is unreadable. */
export class KeyAdmin {
  readonly #engine: Engine
  readonly #policy: Policy

  /** `store` is the store in use, as it was given to the plugin. */
  constructor (readonly store: IdempotencyStore, engine: Engine, policy: Policy) {
    this.#engine = engine
    this.#policy = policy
  }

  async inspect (reference: KeyReference): Promise<KeyReport | null> {
    const id = idOf(reference)
    const record = await this.#engine.store.readAsStored(id)
    if (record === null) return null
    assertKnownFormat(record.fingerprint)
    const report = { id, key: keyOf(id), operationId: operationIdOf(id, record.fingerprint) }
    try {
      return { ...report, ...this.#contentOf(this.#engine.store.decrypt(id, record)) }
    } catch (error) {
      if (!(error instanceof UnreadableRecord)) throw error
      return { ...report, state: 'unreadable', cause: error.message, steps: [], ...originOf(record.fingerprint) }
    }
  }

  /** The keys whose outcome is unknown. An unreadable key with no answer is one of them. */
  async * listAbandoned (): AsyncGenerator<KeyReport, void> {
    for await (const report of this.listUnresolved()) if (report.state !== 'released') yield report
  }

  /** The abandoned, unreadable and released keys. A store with no index of them is walked whole, a page at a time. */
  async * listUnresolved (): AsyncGenerator<KeyReport, void> {
    for await (const page of lapsedPages(this.#engine.store)) {
      for (const [id] of page) {
        const report = await this.inspect({ id })
        if (report !== null && report.state !== 'running' && report.state !== 'completed') yield report
      }
    }
  }

  /** How many keys `listUnresolved` would give, and the age of the oldest. */
  countUnresolved (options: CountOptions = {}): Promise<UnresolvedCount> {
    return countUnresolved(this.#engine.store, options)
  }

  /** Declares that an abandoned request did not take effect, so that a retry runs. Recorded steps are kept. */
  async release (reference: KeyReference): Promise<OperatorResult> {
    const { store } = this.#engine
    return this.#asOwner(idOf(reference), async claim => {
      // The journal is read after the takeover, because until then the old owner could still record a step.
      const record = await store.read(claim.id)
      const hasSteps = record?.finished === false && record.journal !== ''
      return store.leave(claim, hasSteps ? 'release' : 'delete')
    })
  }

  /** Declares how an abandoned request ended, so that retries get this answer. */
  async settle (reference: KeyReference, known: KnownAnswer, options: SettleOptions = {}): Promise<OperatorResult> {
    const { ttlMs = this.#policy.ttlMs } = options
    if (!Number.isSafeInteger(ttlMs) || ttlMs < 1) throw new Misuse('"ttlMs" must be a positive whole number')
    const answer = encodeAnswer(answerFrom(known))
    return this.#asOwner(idOf(reference), claim => this.#engine.store.complete({ ...claim, answer, ttlMs }))
  }

  #contentOf (record: StoredRecord): Omit<KeyReport, 'id' | 'key' | 'operationId'> {
    if (!record.finished) {
      const { steps } = parseJournal(record.journal)
      const origin = originOf(record.fingerprint)
      const stepResults = Object.fromEntries([...steps].map(([name, line]) => [name, resultOf(line)]))
      const details = origin === null ? {} : { ...origin, stepResults }
      return { state: this.#engine.stateOf(record), steps: [...steps.keys()], ...details }
    }
    const answer = decodeAnswer(record.answer)
    return { state: 'completed', steps: [], ...(answer !== null && { statusCode: answer.statusCode }) }
  }

  /** Takes the key over and calls `act`. The store refuses the takeover while the key's owner holds its lease. */
  async #asOwner (id: string, act: (claim: Claim) => Promise<boolean>): Promise<OperatorResult> {
    let record = await this.#read(id)
    if (record?.finished === false && this.#engine.stateOf(record) !== 'running') {
      const { leaseMs, unresolvedTtlMs: ttlMs } = this.#policy
      const claim: Claim = { id, token: this.#engine.newToken(), fingerprint: record.fingerprint, leaseMs, ttlMs }
      const isOwner = await this.#engine.store.takeOver({ ...claim, previousToken: record.token })
      if (isOwner && await act(claim)) return { changed: true }
      record = await this.#read(id)
    }
    return { changed: false, state: record === null ? 'missing' : record.finished ? 'completed' : 'running' }
  }

  async #read (id: string): Promise<StoredRecord | null> {
    const record = await this.#engine.store.read(id)
    if (record !== null) assertKnownFormat(record.fingerprint)
    return record
  }
}

function idOf (reference: KeyReference): string {
  if (typeof reference !== 'object' || reference === null) {
    throw new Misuse('name a key as { key }, { key, scope }, { name, key, scope } or { id }')
  }
  if ('id' in reference && typeof reference.id === 'string') return reference.id
  const { key, scope, name } = reference as { key?: unknown, scope?: unknown, name?: unknown }
  const parsed = checkKey(key)
  if (parsed.kind !== 'key') {
    throw new Misuse(`"key" is not valid: ${parsed.kind === 'invalid' ? parsed.cause : 'it is empty'}`)
  }
  if (name !== undefined) return runId(name, parsed.key, scope ?? null)
  return recordId(parsed.key, scope === undefined ? undefined : checkScope(scope))
}
