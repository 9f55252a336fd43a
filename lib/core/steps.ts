import { Misuse, StepNotCommitted } from './errors.js'
import { parseJournal, resultOf, stepLine } from './journal.js'
import type { Operation } from './operation.js'
import type { Claim, Owner } from './store.js'
import type { RecordName, TimedStore } from './timed-store.js'

const MAX_STEP_BYTES = 1024 * 1024

export interface StepContext {
  /** The same on every attempt at this step. Pass it on as the provider's own idempotency key. */
  key: string
  signal: AbortSignal
  /**
   * Records the step inside your own database transaction, so that both commit or neither does. Call it last in that
   * transaction, with a function that runs one SQL statement there. Postgres store only.
   */
  record: <Result>(result: Result, execute: (sql: string) => unknown) => Promise<Result>
}

export type StepFunction<Result> = (context: StepContext) => Result | Promise<Result>

type Call = (record: StepContext['record']) => unknown

/** Runs one attempt's steps, and holds the results that earlier attempts recorded. */
export class Steps {
  readonly #store: TimedStore
  readonly #owner: Owner & RecordName
  readonly #operation: Operation
  readonly #recorded: Map<string, string>
  readonly #running = new Map<string, Promise<string>>()
  readonly #onRefused: () => void
  #unsaved = ''

  /** `recorded` has each step's journal line by its name. `onRefused` is called if the store knows another owner. */
  constructor (
    store: TimedStore, claim: Claim, operation: Operation, recorded: Map<string, string>, onRefused: () => void
  ) {
    this.#store = store
    this.#owner = { id: claim.id, token: claim.token, transactional: claim.transactional, fingerprint: claim.fingerprint }
    this.#operation = operation
    this.#recorded = recorded
    this.#onRefused = onRefused
  }

  /** The journal lines that the store failed to take. They go with the attempt's next write. */
  get unsaved (): string {
    return this.#unsaved
  }

  /** A result always passes through JSON, so the first attempt sees the same value as a later one. */
  async run<Result> (name: string, call: Call): Promise<Result> {
    let line = this.#recorded.get(name) ?? this.#running.get(name)
    if (line === undefined) this.#running.set(name, line = this.#call(name, call).finally(() => this.#running.delete(name)))
    return resultOf(await line) as Result
  }

  /** Resolves once no step is running. One can outlive its handler, as when `Promise.all` rejects early. */
  async settled (): Promise<void> {
    await Promise.allSettled(this.#running.values())
  }

  async #call (name: string, call: Call): Promise<string> {
    let usedRecord = false
    let result: unknown
    try {
      result = await call(async (result, execute) => {
        usedRecord = true
        if (typeof execute !== 'function') {
          throw new Misuse('record(result, execute) takes a function that runs one SQL statement')
        }
        const sql = this.#store.recordStatement({ ...this.#owner, step: name, text: serialize(name, result) })
        await executeRedacted(execute, sql)
        return result
      })
    } catch (error) {
      // The transaction may have committed all the same. If so, calling this step again must not repeat it.
      if (usedRecord) await this.#readBack(name).catch(() => {})
      throw error
    }
    if (usedRecord) return this.#readBack(name)

    const line = serialize(name, result)
    await this.#append(line)
    this.#recorded.set(name, line)
    return line
  }

  /** Only the store knows whether the app's transaction committed, because a rollback need not throw. */
  async #readBack (name: string): Promise<string> {
    const record = await this.#store.read(this.#owner.id)
    const isOwner = record?.finished === false && record.token === this.#owner.token
    const line = isOwner ? parseJournal(record.journal).steps.get(name) : undefined
    if (!isOwner) this.#onRefused()
    if (line === undefined) {
      throw new StepNotCommitted(name, isOwner ? 'its transaction did not commit' : 'this attempt no longer owns its key')
    }
    this.#recorded.set(name, line)
    return line
  }

  async #append (line: string): Promise<void> {
    const text = this.#unsaved + line
    this.#unsaved = ''
    try {
      if (!await this.#store.append({ ...this.#owner, text })) this.#onRefused()
    } catch (error) {
      // The call has already taken effect, so the handler gets its result even if the store is down.
      this.#unsaved += text
      this.#operation.reportError(error)
    }
  }
}

/**
 * Some ORMs copy a failed statement into the error's message, which Fastify sends to the client. This one holds the
 * step's result, so it is taken out. The error stays the same object, because the ORM may use it to decide on a retry.
 */
async function executeRedacted (execute: (sql: string) => unknown, sql: string): Promise<void> {
  try {
    await execute(sql)
  } catch (error) {
    if (error instanceof Error && error.message.includes(sql)) error.message = error.message.split(sql).join('(record)')
    throw error
  }
}

function serialize (name: string, result: unknown): string {
  let line: string
  try {
    line = stepLine(name, result)
  } catch (error) {
    throw new Misuse(`step "${name}" ran, but its result cannot be recorded as JSON: ${(error as Error).message}`)
  }
  if (Buffer.byteLength(line) > MAX_STEP_BYTES) {
    throw new Misuse(
      `step "${name}" ran, but its result is over ${MAX_STEP_BYTES} bytes of JSON; return only what the handler needs`
    )
  }
  return line
}
