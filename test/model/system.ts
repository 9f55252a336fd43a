import { randomUUID } from 'node:crypto'
import Fastify, { type FastifyInstance } from 'fastify'
import { type IdempotencyContext, type IdempotencyStore, idempotencyPlugin } from '../../lib/index.js'
import {
  type Command, DAY_MS, type Ending, type Entry, INSTANCES, NOTHING, numbering, type Observation, type Options
} from './commands.js'
import { Retention } from './retention.js'

// The lease is so long that nothing lapses or is renewed unless a command says so.
const LEASE_MS = 3_600_000
const WORK_NAME = 'payment.requested'
const ERROR_MEMBERS = { sdk: {}, 'http-errors': { expose: true }, fastify: { code: 'FST_EXAMPLE' } }
const CUT_OFF = new Error('The call was cut off.')
const STEP_REFUSALS = { FST_IDEMPOTENCY_OWNERSHIP_LOST: 'step refused', FST_IDEMPOTENCY_MISUSE: 'step refused after release()' }

interface Handler {
  number: number
  context: IdempotencyContext
  end (ending: Ending): Promise<Observation>
}

/** The plugin on several instances that share a store, with handlers that do as commands tell them. */
export class System {
  key = ''
  readonly #retention: Retention
  readonly #instances: FastifyInstance[] = []
  readonly #running: Handler[] = []
  #started = 0
  #numberOfStepKey = numbering()
  #onStart: (context: IdempotencyContext, end: (ending: Ending) => void) => void

  constructor (readonly entry: Entry, private readonly store: IdempotencyStore, private readonly options: Options) {
    this.#retention = new Retention(store)
  }

  async open (): Promise<void> {
    // The last instance only inspects.
    while (this.#instances.length <= INSTANCES) this.#instances.push(await this.#startInstance())
  }

  async close (): Promise<void> {
    for (const instance of this.#instances) await instance.close()
  }

  /** Ends every handler, and moves to a key that was never used. */
  async reset (): Promise<void> {
    await Promise.all(this.#running.splice(0).map(handler => handler.end({ status: 429 })))
    this.key = randomUUID()
    this.#started = 0
    this.#numberOfStepKey = numbering()
  }

  async apply (command: Command): Promise<Observation> {
    if ('handler' in command) {
      const handler = this.#running[command.handler % this.#running.length]
      if (handler === undefined) return NOTHING
      if (command.kind === 'step') return this.#step(handler, command.name, command.isCutOff)
      if (command.kind === 'callRelease') {
        handler.context.release()
        return NOTHING
      }
      this.#running.splice(this.#running.indexOf(handler), 1)
      return this.#retention.afterAnswer(command.thenDays * DAY_MS, () => handler.end(command.ending))
    }

    switch (command.kind) {
      case 'send':
        return this.#send(command.caller, command.amount, command.instance)
      case 'neglect': {
        const report = await this.#report(command.caller)
        if (report !== null) await this.#retention.neglect(report.id, command.days * DAY_MS)
        return NOTHING
      }
      case 'release':
      case 'settle': {
        const { idempotency } = this.#instances[command.instance]
        const reference = this.#referenceOf(command.caller)
        const result = command.kind === 'release'
          ? await idempotency.release(reference)
          : await idempotency.settle(reference, { statusCode: 200, body: { status: 200, by: 'operator' } })
        return { saw: 'state' in result ? `operator refused: ${result.state}` : `operator did ${command.kind}` }
      }
    }
  }

  async inspect (caller: string) {
    const report = await this.#report(caller)
    return report && { state: report.state, steps: report.steps }
  }

  #report (caller: string) {
    return this.#instances[INSTANCES].idempotency.inspect(this.#referenceOf(caller))
  }

  #referenceOf (caller: string) {
    return { key: this.key, scope: caller, ...this.entry === 'run' && { name: WORK_NAME } }
  }

  async #startInstance (): Promise<FastifyInstance> {
    const app = Fastify()
    app.register(idempotencyPlugin, {
      store: this.store,
      scope: request => request.headers['x-caller'] as string,
      leaseMs: LEASE_MS,
      timeoutMs: 30_000,
      waitMs: 0,
      ...this.options
    })
    app.setErrorHandler(({ statusCode, by }, _request, reply) => reply.code(statusCode).send({ by }))
    app.post('/', async (request, reply) => {
      const { status, by } = await this.#work(request.idempotency)
      return reply.code(status).send({ by })
    })
    await app.ready()
    return app
  }

  /** The body of every handler, for both entries. It waits until a command tells it how to end. */
  async #work (context: IdempotencyContext): Promise<{ status: number, by: number }> {
    const by = this.#started
    if (this.options.transactional) await context.tx.query('INSERT INTO writes (key, handler) VALUES ($1, $2)', [this.key, by])
    const { status, throws } = await new Promise<Ending>(resolve => this.#onStart(context, resolve))
    if (throws === undefined) return { status, by }
    throw Object.assign(new Error('The handler failed.'), { statusCode: status, by }, ERROR_MEMBERS[throws])
  }

  /** Resolves when a handler starts, or when the caller gets an answer without one. */
  #send (caller: string, amount: number, instance: number): Promise<Observation> {
    return new Promise((resolve, reject) => {
      const app = this.#instances[instance]
      const answer = this.entry === 'run' ? this.#callRun(app, caller, amount) : this.#post(app, caller, amount)
      answer.then(resolve, reject)
      this.#onStart = (context, end) => {
        this.#running.push({ number: this.#started++, context, end: ending => { end(ending); return answer } })
        resolve({ saw: context.recovered ? 'recovery' : 'run' })
      }
    })
  }

  async #post (app: FastifyInstance, caller: string, amount: number): Promise<Observation> {
    const headers = { 'idempotency-key': this.key, 'x-caller': caller }
    const response = await app.inject({ method: 'POST', url: '/', headers, body: { amount } })
    const { error, by } = response.json()
    const status = response.statusCode
    if (error !== undefined) return { saw: error, status }
    return { saw: 'idempotent-replayed' in response.headers ? 'replay' : 'answer', status, by }
  }

  async #callRun (app: FastifyInstance, caller: string, amount: number): Promise<Observation> {
    try {
      const options = { name: WORK_NAME, key: this.key, scope: caller, payload: { amount } }
      const { value, replayed } = await app.idempotency.run(options, context => this.#work(context))
      return { saw: replayed ? 'replay' : 'answer', ...value }
    } catch ({ code, statusCode: status, by }) {
      // Only the function's own errors have `by`.
      return by === undefined ? { saw: code, status } : { saw: 'answer', status, by }
    }
  }

  async #step ({ context, number }: Handler, name: string, isCutOff: boolean): Promise<Observation> {
    let stepKey: number | undefined
    try {
      const by = await context.step(name, ({ key }) => {
        stepKey = this.#numberOfStepKey(key)
        if (isCutOff) throw CUT_OFF
        return number
      })
      if (stepKey !== undefined) return { saw: 'step called', by, stepKey }
      return { saw: by === number ? 'own step recalled' : 'earlier step recalled', by }
    } catch (error) {
      if (error === CUT_OFF) return { saw: 'step cut off', stepKey }
      if (stepKey !== undefined || !(error.code in STEP_REFUSALS)) throw error
      return { saw: STEP_REFUSALS[error.code] }
    }
  }
}
