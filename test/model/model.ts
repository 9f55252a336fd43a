// The documented behaviour, with no store, clock or concurrency, and no code from the plugin.
import { type Command, NOTHING, type Observation, type Policy } from './commands.js'

interface Handler {
  /** Handlers are numbered as they start, and each puts its number in its answer and its steps' results. */
  number: number
  caller: string
  amount: number
  instance: number
  recovered: boolean
  steps: Map<string, number>
  knowsItLostTheKey: boolean
}

interface Key {
  amount: number
  state: 'running' | 'abandoned' | 'released' | 'completed'
  owner?: Handler
  steps: Map<string, number>
  answer?: { status: number, by: number | 'operator' }
}

const IN_PROGRESS = { saw: 'idempotency_key_in_progress', status: 409 }

export class Model {
  /** The handlers whose writes through `tx` have committed. */
  readonly committed: number[] = []
  readonly #keys = new Map<string, Key>()
  readonly #running: Handler[] = []
  #started = 0

  constructor (private readonly policy: Policy) {}

  apply (command: Command): Observation {
    if ('handler' in command) {
      const handler = this.#running[command.handler % this.#running.length]
      if (handler === undefined) return NOTHING
      if (command.kind === 'step') return this.#step(handler, command.name)
      this.#running.splice(this.#running.indexOf(handler), 1)
      return command.kind === 'throw' ? this.#throw(handler) : this.#answer(handler, command.status, command.thenExpire)
    }

    const { caller } = command
    const key = this.#keys.get(caller)
    switch (command.kind) {
      case 'send':
        return this.#send(caller, command.amount, command.instance)
      case 'lapse':
        if (key?.state === 'running') key.state = 'abandoned'
        return NOTHING
      case 'expireUnfinished':
        if (key?.state !== 'completed') this.#keys.delete(caller)
        return NOTHING
      case 'release':
      case 'settle': {
        const state = key === undefined ? 'missing' : this.#stateSeenFrom(key, command.instance)
        if (state !== 'abandoned' && state !== 'released') return { saw: `operator refused: ${state}` }
        if (command.kind === 'release') this.#release(caller)
        else this.#complete(caller, key.amount, { status: 200, by: 'operator' })
        return { saw: `operator did ${command.kind}` }
      }
    }
  }

  /** As an instance that runs no handlers reports it. */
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
    if (state === 'abandoned' && this.policy === 'refuse') return { saw: 'idempotency_outcome_unknown', status: 500 }

    const recovered = state === 'abandoned'
    const owner = { number: this.#started++, caller, amount, instance, recovered, steps: new Map(key?.steps), knowsItLostTheKey: false }
    this.#running.push(owner)
    this.#keys.set(caller, { amount, state: 'running', owner, steps: new Map(key?.steps) })
    return { saw: recovered ? 'recovery' : 'run' }
  }

  #step (handler: Handler, name: string): Observation {
    if (handler.steps.has(name)) {
      const by = handler.steps.get(name)
      return { saw: by === handler.number ? 'own step recalled' : 'earlier step recalled', by }
    }
    if (handler.knowsItLostTheKey) return { saw: 'step refused' }
    handler.steps.set(name, handler.number)
    const key = this.#keys.get(handler.caller)
    if (key?.owner === handler) key.steps.set(name, handler.number)
    else handler.knowsItLostTheKey = true
    return { saw: 'step called', by: handler.number }
  }

  #answer (handler: Handler, status: number, thenExpire: boolean): Observation {
    const { caller, amount, number } = handler
    const key = this.#keys.get(caller)
    const own = { status, by: number }
    const isTransactional = this.policy === 'transactional'

    // Work that cannot be undone is recorded if the key is free. A transaction needs the key to be still its own.
    if (key?.owner === handler || (key === undefined && !isTransactional)) {
      this.#complete(caller, amount, own)
      if (isTransactional) this.committed.push(number)
      if (thenExpire) this.#keys.delete(caller)
      return { saw: 'answer', ...own }
    }
    if (key?.amount !== amount) return isTransactional ? IN_PROGRESS : { saw: 'answer', ...own }
    return key.state === 'completed' ? { saw: 'replay', ...key.answer } : IN_PROGRESS
  }

  #throw (handler: Handler): Observation {
    const key = this.#keys.get(handler.caller)
    if (key?.owner === handler) {
      // A failed recovery still cannot say what the first attempt did.
      if (handler.recovered) Object.assign(key, { state: 'abandoned', owner: undefined })
      else this.#release(handler.caller)
    }
    return { saw: 'Internal Server Error', status: 500 }
  }

  #release (caller: string): void {
    const key = this.#keys.get(caller)
    if (key.steps.size === 0) this.#keys.delete(caller)
    else Object.assign(key, { state: 'released', owner: undefined })
  }

  #complete (caller: string, amount: number, answer: Key['answer']): void {
    this.#keys.set(caller, { amount, state: 'completed', steps: new Map(), answer })
  }
}
