import { Misuse } from './errors.js'
import { stepKeyOf } from './identity.js'
import { resultOf, stepLine } from './journal.js'

export const MAX_STEP_BYTES = 1024 * 1024

export interface StepContext {
  /** The same on every attempt at this step: pass it on as the provider's own idempotency key. */
  key: string
  signal: AbortSignal
}

export type StepFunction<Result> = (context: StepContext) => Result | Promise<Result>

export interface StepHost {
  readonly operationId: string
  readonly signal: AbortSignal
  /** Resolves to false if the store could not be reached. */
  record: (text: string) => Promise<boolean>
}

/** One attempt's foreign calls, and the results that earlier attempts recorded. */
export class Steps {
  readonly #host: StepHost
  readonly #lines = new Map<string, string | Promise<string>>()
  readonly #unsaved = new Set<string>()
  #anyTookEffect: boolean

  constructor (host: StepHost, recorded: Map<string, string>) {
    this.#host = host
    for (const [name, line] of recorded) this.#lines.set(name, line)
    this.#anyTookEffect = recorded.size > 0
  }

  get anyTookEffect (): boolean {
    return this.#anyTookEffect
  }

  /** Results that the store has yet to take. */
  get unsaved (): string {
    return [...this.#unsaved].join('')
  }

  /** A result always passes through JSON, so the first attempt sees what a later one will. */
  async run<Result> (name: string, call: StepFunction<Result>): Promise<Result> {
    if (typeof name !== 'string' || name === '' || typeof call !== 'function') {
      throw new Misuse('step(name, fn) takes a name that is not empty, and a function')
    }
    let line = this.#lines.get(name)
    if (line === undefined) {
      line = this.#call(name, call)
      this.#lines.set(name, line)
      line.catch(() => this.#lines.delete(name))
    }
    return resultOf(await line) as Result
  }

  /** Resolves once no call is out, as one may be after `Promise.all` has rejected. */
  async settled (): Promise<void> {
    await Promise.allSettled(this.#lines.values())
  }

  async #call (name: string, call: StepFunction<unknown>): Promise<string> {
    const { operationId, signal } = this.#host
    signal.throwIfAborted()
    const result = await call({ key: stepKeyOf(operationId, name), signal })
    this.#anyTookEffect = true

    const line = serialize(name, result)
    this.#unsaved.add(line)
    const sending = [...this.#unsaved]
    // A result in hand is worth more than an error: if the store is down, it goes with the next write.
    if (await this.#host.record(sending.join(''))) for (const saved of sending) this.#unsaved.delete(saved)
    return line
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
    throw new Misuse(`step "${name}" ran, but its result is over ${MAX_STEP_BYTES} bytes of JSON; return only what the handler needs`)
  }
  return line
}
