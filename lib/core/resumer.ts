import { setTimeout as sleep } from 'node:timers/promises'
import { type Answer, encodeWithinLimit } from './answer.js'
import type { Attempt } from './attempt.js'
import { AttemptContext, type IdempotencyContext } from './context.js'
import type { Engine } from './engine.js'
import { StoreError } from './errors.js'
import { decodeFingerprint, originOf } from './fingerprint.js'
import { keyOf } from './identity.js'
import { type Journal, parseJournal, resumeLine } from './journal.js'
import { type Endpoint, Operation } from './operation.js'
import { outcomeOf } from './outcome.js'
import { decodeRequest, MAX_RESUMES, type ResumedRequest } from './saved-request.js'
import type { ResumeEntry, UnfinishedRecord } from './store.js'
import type { Logger } from './telemetry.js'

/** For each route, on each instance. */
export const MAX_CONCURRENT_RESUMES = 32

// A key that was still running is looked at again after RECHECK_MS, so it is found within the sum of the two.
const POLL_MS = 1000
const RECHECK_MS = 2000

export interface ResumableRoute {
  /** The route's name in the resume queue. */
  name: string
  endpoint: Endpoint
  log: Logger
  resume: (request: ResumedRequest, context: IdempotencyContext) => Promise<Answer>
}

/** Finishes one route's abandoned keys. Every instance runs one, and the takeover decides which of them gets a key. */
export class Resumer {
  readonly #engine: Engine
  readonly #route: ResumableRoute
  #running = 0
  #onRoom: (() => void) | undefined

  constructor (engine: Engine, route: ResumableRoute) {
    this.#engine = engine
    this.#route = route
  }

  /** Polls the queue until the engine begins to close. It never rejects. */
  async run (): Promise<void> {
    const pollMs = Math.min(POLL_MS, this.#route.endpoint.policy.leaseMs)
    for (let hasMore = false; ; hasMore = await this.#poll(pollMs * RECHECK_MS / POLL_MS)) {
      if (!hasMore) await sleep(pollMs, undefined, { ref: false })
      if (this.#running === MAX_CONCURRENT_RESUMES) await new Promise<void>(resolve => { this.#onRoom = resolve })
      if (this.#engine.isClosing) return
    }
  }

  /** Resolves to true if more keys may be due. */
  async #poll (recheckMs: number): Promise<boolean> {
    const limit = MAX_CONCURRENT_RESUMES - this.#running
    try {
      const entries = await this.#engine.store.takeResumes({ route: this.#route.name, limit, delayMs: recheckMs })
      for (const entry of entries) {
        this.#running++
        this.#visit(entry).catch(error => this.#logFault(error, entry)).finally(() => {
          this.#running--
          this.#onRoom?.()
        })
      }
      return entries.length === limit
    } catch (error) {
      this.#logFault(error)
      return false
    }
  }

  /** Resumes a queued key, leaves it for later, or removes it from the queue. */
  async #visit (entry: ResumeEntry): Promise<void> {
    const engine = this.#engine
    const { endpoint, log } = this.#route
    const record = await engine.store.read(entry.id)
    const origin = record === null ? null : originOf(record.fingerprint)
    // Once a record has expired, its id may be used again on another route.
    if (record?.finished !== false || origin?.method !== endpoint.method || origin.route !== endpoint.route) {
      await engine.store.cancelResume(entry)
      return
    }
    const state = engine.stateOf(record)
    if (state === 'running') return

    const identity = { id: entry.id, fingerprint: decodeFingerprint(record.fingerprint) }
    const operation = new Operation(endpoint, keyOf(entry.id), identity, log, () => false)
    const isInTime = Date.now() - Date.parse(origin.startedAt) <= endpoint.policy.ttlMs
    if (isInTime && mayResume(parseJournal(record.journal))) return this.#takeOver(operation, record)
    if (await engine.store.cancelResume(entry) && state === 'abandoned') operation.report('resume_given_up')
  }

  async #takeOver (operation: Operation, record: UnfinishedRecord): Promise<void> {
    const attempt = await this.#engine.takeOver(operation, record)
    if (attempt === null) return
    const { journal } = attempt
    // Until the takeover, the former owner could still end with a refusal.
    if (journal === null || !mayResume(journal)) {
      await attempt.end('notRun')
      return
    }
    // A call that never returns gives up its place when it loses its lease.
    await new Promise<void>((resolve, reject) => {
      attempt.onLost = resolve
      this.#resume(attempt, journal).then(resolve, reject)
    })
  }

  async #resume (attempt: Attempt, journal: Journal): Promise<void> {
    const { operation, claim: { id, token, transactional, fingerprint } } = attempt
    let answer: Answer
    try {
      // The try is counted before it begins, so that a request which ends the process is given up too.
      journal.resumedBy.add(token)
      attempt.keepResumable(this.#route.name, journal.request!)
      const isOwner = await this.#engine.store.append({ id, token, transactional, fingerprint, text: resumeLine(token) })
      if (!isOwner) throw new StoreError('another attempt took the key over', false)
      operation.report('resume_started')
      answer = await this.#route.resume(decodeRequest(journal.request!), new AttemptContext(attempt))
    } catch (error) {
      await attempt.end('failure')
      return operation.reportThrow('resume_failed', error)
    }
    const { statusCode } = answer
    const observed = { statusCode, sentStatusCode: statusCode, thrown: null, validationError: undefined }
    const outcome = outcomeOf(observed, operation)
    const stored = attempt.stores(outcome) ? encodeWithinLimit(answer, operation) : undefined
    const decision = await attempt.end(outcome, statusCode, stored)
    operation.report(stored !== undefined && decision === null ? 'resume_finished' : 'resume_failed', statusCode)
  }

  #logFault (error: unknown, entry?: ResumeEntry): void {
    if (this.#engine.isClosing) return
    const details = { err: StoreError.from(error), route: this.#route.name, key: entry && keyOf(entry.id) }
    this.#route.log.warn(details, entry ? 'could not resume this key' : 'could not look for keys to resume')
  }
}

function mayResume ({ isResumable, resumedBy }: Journal): boolean {
  return isResumable && resumedBy.size < MAX_RESUMES
}
