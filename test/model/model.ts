// The documented behaviour, with no store, clock or concurrency, and no code from the plugin.
import { type Command, DAY_MS, type Ending, type Entry, NOTHING, numbering, type Observation, type Options } from './commands.js'

interface Handler {
  /** Handlers are numbered as they start, and each puts its number in its answer and its steps' results. */
  number: number
  caller: string
  amount: number
  instance: number
  recovered: boolean
  steps: Map<string, number>
  hasBegunStep: boolean
  hasCalledRelease: boolean
  knowsItLostTheKey: boolean
}

interface Key {
  amount: number
  state: 'running' | 'abandoned' | 'released' | 'completed'
  owner?: Handler
  steps: Map<string, number>
  /** A step was recorded, or the key was freed after one had begun. Such a key is never deleted when it is freed. */
  isBound: boolean
  answer?: { status: number, by: number | 'operator' }
}

const IN_PROGRESS = { saw: 'idempotency_key_in_progress', status: 409 }
const NOT_STORED = [401, 403, 408, 409, 425, 429]

export class Model {
  /** The handlers whose writes through `tx` have committed. */
  readonly committed: number[] = []
  /** The rules that have been applied and that no observation names. */
  readonly rulesUsed = new Set<string>()
  readonly #entry: Entry
  readonly #options: Required<Options>
  readonly #keys = new Map<string, Key>()
  readonly #running: Handler[] = []
  readonly #numberOfStepKey = numbering()
  #started = 0

  constructor (entry: Entry, { transactional = false, ttlMs = DAY_MS, unresolvedTtlMs = 30 * DAY_MS, ...given }: Options) {
    this.#entry = entry
    this.#options = {
      onFailure: transactional ? 'release' : 'keep',
      onAbandoned: transactional ? 'rerun' : 'refuse',
      ...given,
      transactional,
      ttlMs,
      unresolvedTtlMs: Math.max(unresolvedTtlMs, ttlMs)
    }
  }

  apply (command: Command): Observation {
    if ('handler' in command) {
      const handler = this.#running[command.handler % this.#running.length]
      if (handler === undefined) return NOTHING
      if (command.kind === 'step') return this.#step(handler, command.name, command.isCutOff)
      if (command.kind === 'callRelease') {
        handler.hasCalledRelease = true
        return NOTHING
      }
      this.#running.splice(this.#running.indexOf(handler), 1)
      return this.#end(handler, command.ending, command.thenDays)
    }

    const { caller } = command
    const key = this.#keys.get(caller)
    switch (command.kind) {
      case 'send':
        return this.#send(caller, command.amount, command.instance)
      case 'neglect':
        if (key !== undefined && key.state !== 'completed') this.#neglect(caller, command.days * DAY_MS)
        return NOTHING
      case 'release':
      case 'settle': {
        const state = key === undefined ? 'missing' : this.#stateSeenFrom(key, command.instance)
        if (state !== 'abandoned' && state !== 'released') return { saw: `operator refused: ${state}` }
        if (command.kind === 'release') this.#free(caller)
        else this.#complete(caller, key.amount, { status: 200, by: 'operator' })
        return { saw: `operator did ${command.kind}` }
      }
    }
  }

  /** The key as an instance that runs no handlers reports it. */
  inspect (caller: string) {
    const key = this.#keys.get(caller)
    return key === undefined ? null : { state: key.state, steps: [...key.steps.keys()] }
  }

  /** An instance knows that its own handler is alive, whatever the lease says. */
  #stateSeenFrom ({ state, owner }: Key, instance: number) {
    return owner?.instance === instance ? 'running' : state
  }

  #send (caller: string, amount: number, instance: number): Observation {
    const key = this.#keys.get(caller)
    const state = key && this.#stateSeenFrom(key, instance)
    if (key !== undefined && key.amount !== amount) return { saw: 'idempotency_key_reused', status: 422 }
    if (state === 'completed') return { saw: 'replay', ...key.answer }
    if (state === 'running') return IN_PROGRESS
    const recovered = state === 'abandoned'
    if (recovered && this.#options.onAbandoned === 'refuse') return { saw: 'idempotency_outcome_unknown', status: 500 }

    const owner: Handler = {
      number: this.#started++,
      caller,
      amount,
      instance,
      recovered,
      steps: new Map(key?.steps),
      hasBegunStep: false,
      hasCalledRelease: false,
      knowsItLostTheKey: false
    }
    this.#running.push(owner)
    this.#keys.set(caller, { amount, state: 'running', owner, steps: new Map(key?.steps), isBound: key?.isBound ?? false })
    return { saw: recovered ? 'recovery' : 'run' }
  }

  #step (handler: Handler, name: string, isCutOff: boolean): Observation {
    if (handler.hasCalledRelease) return { saw: 'step refused after release()' }
    if (handler.steps.has(name)) {
      const by = handler.steps.get(name)
      return { saw: by === handler.number ? 'own step recalled' : 'earlier step recalled', by }
    }
    if (handler.knowsItLostTheKey) return { saw: 'step refused' }

    // Every attempt at one caller's request sends the same key for a step, and nobody else sends that key.
    const stepKey = this.#numberOfStepKey(`${handler.caller} ${handler.amount} ${name}`)
    handler.hasBegunStep = true
    if (isCutOff) return { saw: 'step cut off', stepKey }

    handler.steps.set(name, handler.number)
    const key = this.#keys.get(handler.caller)
    if (key?.owner === handler) {
      key.steps.set(name, handler.number)
      key.isBound = true
    } else {
      handler.knowsItLostTheKey = true
    }
    return { saw: 'step called', by: handler.number, stepKey }
  }

  #classify ({ hasCalledRelease }: Handler, { status, throws }: Ending): 'stored' | 'refusal' | 'failure' {
    if (hasCalledRelease) return 'refusal'
    if (this.#entry === 'run') return throws === undefined ? 'stored' : 'failure'
    if (status >= 500 || status === 408) return 'failure'
    if (!NOT_STORED.includes(status)) return 'stored'
    if (throws !== 'sdk') return 'refusal'
    const canRerun = this.#options.onFailure === 'release' || this.#options.onAbandoned === 'rerun'
    return !canRerun && [401, 403, 409].includes(status) ? 'stored' : 'failure'
  }

  #end (handler: Handler, ending: Ending, thenDays: number): Observation {
    const kind = this.#classify(handler, ending)
    this.rulesUsed.add(handler.hasCalledRelease ? 'release()' : ending.throws === 'sdk' ? `${kind} from an SDK` : kind)
    if (kind === 'stored') return this.#store(handler, ending, thenDays)

    const key = this.#keys.get(handler.caller)
    if (key?.owner === handler) {
      const isKept = kind === 'failure' && this.#options.onFailure === 'keep'
      if (!isKept && handler.recovered) this.rulesUsed.add('a recovered key stays abandoned')
      // A recovered attempt cannot say what the attempt before it did.
      if (isKept || handler.recovered) {
        Object.assign(key, { state: 'abandoned', owner: undefined })
      } else {
        if (handler.hasBegunStep && !key.isBound) this.rulesUsed.add('a step that never returned binds its key')
        key.isBound ||= handler.hasBegunStep
        this.#free(handler.caller)
      }
    }
    return { saw: 'answer', status: ending.status, by: handler.number }
  }

  #store (handler: Handler, { status, throws }: Ending, thenDays: number): Observation {
    const { caller, amount, number } = handler
    const key = this.#keys.get(caller)
    const own = { status, by: number }
    // A throw rolls the transaction back, so its answer is stored like that of any other route.
    const commits = this.#options.transactional && throws === undefined

    // Work that cannot be undone is recorded if the key is free. A commit needs the key to be still its own.
    if (key?.owner === handler || (key === undefined && !commits)) {
      this.#complete(caller, amount, own)
      if (commits) this.committed.push(number)
      if (thenDays * DAY_MS >= this.#options.ttlMs) this.#keys.delete(caller)
      return { saw: 'answer', ...own }
    }
    if (key?.amount !== amount) return commits ? IN_PROGRESS : { saw: 'answer', ...own }
    return key.state === 'completed' ? { saw: 'replay', ...key.answer } : IN_PROGRESS
  }

  #neglect (caller: string, forMs: number): void {
    const key = this.#keys.get(caller)
    if (key.state === 'running') key.state = 'abandoned'
    if (forMs < this.#options.unresolvedTtlMs) return
    this.rulesUsed.add('an unresolved key expires')
    this.#keys.delete(caller)
  }

  #free (caller: string): void {
    const key = this.#keys.get(caller)
    if (key.isBound) Object.assign(key, { state: 'released', owner: undefined })
    else this.#keys.delete(caller)
  }

  #complete (caller: string, amount: number, answer: Key['answer']): void {
    this.#keys.set(caller, { amount, state: 'completed', steps: new Map(), isBound: true, answer })
  }
}
