import { randomUUID } from 'node:crypto'
import Fastify, { type FastifyInstance, type FastifyRequest, type LightMyRequestResponse } from 'fastify'
import { type Completion, type IdempotencyStore, idempotencyPlugin } from '../../lib/index.js'
import { type Command, INSTANCES, NOTHING, type Observation, type Policy } from './commands.js'

// Nothing lapses, is renewed or expires unless a command says so.
const HOUR_MS = 3_600_000

interface Handler {
  number: number
  request: FastifyRequest
  /** With no status the handler throws. */
  end (status?: number): Promise<LightMyRequestResponse>
}

/** The plugin on several instances that share a store, with handlers that do as commands tell them. */
export class System {
  key = ''
  readonly #instances: FastifyInstance[] = []
  readonly #running: Handler[] = []
  #started = 0
  #onStart: (request: FastifyRequest, end: (status?: number) => void) => void
  #keepsAnswersBriefly = false

  constructor (private readonly store: IdempotencyStore, private readonly policy: Policy) {}

  async open (): Promise<void> {
    this.#controlRetention()
    // The last one only inspects.
    while (this.#instances.length <= INSTANCES) this.#instances.push(await this.#startInstance())
  }

  async close (): Promise<void> {
    for (const instance of this.#instances) await instance.close()
  }

  /** Ends every handler, and moves to a key that was never used. */
  async reset (): Promise<void> {
    await Promise.all(this.#running.splice(0).map(handler => handler.end()))
    this.key = randomUUID()
    this.#started = 0
  }

  async apply (command: Command): Promise<Observation> {
    if ('handler' in command) {
      const handler = this.#running[command.handler % this.#running.length]
      if (handler === undefined) return NOTHING
      if (command.kind === 'step') return step(handler, command.name)
      this.#running.splice(this.#running.indexOf(handler), 1)
      return command.kind === 'throw' ? observe(await handler.end()) : this.#answer(handler, command.status, command.thenExpire)
    }

    const reference = { key: this.key, scope: command.caller }
    switch (command.kind) {
      case 'send':
        return this.#send(command.caller, command.amount, command.instance)
      case 'lapse':
      case 'expireUnfinished':
        return this.#endLease(command.caller, command.kind === 'expireUnfinished')
      case 'release':
      case 'settle': {
        const { idempotency } = this.#instances[command.instance]
        const result = await (command.kind === 'release' ? idempotency.release(reference) : idempotency.settle(reference, { statusCode: 200, body: { by: 'operator' } }))
        return { saw: 'state' in result ? `operator refused: ${result.state}` : `operator did ${command.kind}` }
      }
    }
  }

  async inspect (caller: string) {
    const report = await this.#report(caller)
    return report && { state: report.state, steps: report.steps }
  }

  #report (caller: string) {
    return this.#instances[INSTANCES].idempotency.inspect({ key: this.key, scope: caller })
  }

  async #startInstance (): Promise<FastifyInstance> {
    const app = Fastify()
    const transactional = this.policy === 'transactional'
    app.register(idempotencyPlugin, {
      store: this.store,
      scope: request => request.headers['x-caller'] as string,
      leaseMs: HOUR_MS,
      ttlMs: HOUR_MS,
      timeoutMs: 30_000,
      waitMs: 0,
      transactional,
      onAbandoned: this.policy === 'refuse' ? 'refuse' : 'rerun'
    })
    app.post('/', async (request, reply) => {
      const by = this.#started
      if (transactional) await request.idempotency.tx.query('INSERT INTO writes (key, handler) VALUES ($1, $2)', [this.key, by])
      const status = await new Promise<number | undefined>(resolve => this.#onStart(request, resolve))
      if (status === undefined) throw new Error('the handler failed')
      return reply.code(status).send({ by })
    })
    await app.ready()
    return app
  }

  #send (caller: string, amount: number, instance: number): Promise<Observation> {
    return new Promise((resolve, reject) => {
      const response = this.#instances[instance].inject({ method: 'POST', url: '/', headers: { 'idempotency-key': this.key, 'x-caller': caller }, body: { amount } })
        .then(response => response)
      response.then(observe).then(resolve, reject)
      this.#onStart = (request, end) => {
        this.#running.push({ number: this.#started++, request, end: status => { end(status); return response } })
        resolve({ saw: request.idempotency.recovered ? 'recovery' : 'run' })
      }
    })
  }

  async #answer (handler: Handler, status: number, thenExpire: boolean): Promise<Observation> {
    this.#keepsAnswersBriefly = thenExpire
    const response = await handler.end(status)
    this.#keepsAnswersBriefly = false
    if (thenExpire) await outliveOneMillisecond()
    return observe(response)
  }

  async #endLease (caller: string, thenExpire: boolean): Promise<Observation> {
    const report = await this.#report(caller)
    const record = report && await this.store.read(report.id)
    if (record?.finished !== false) return NOTHING
    await this.store.renew({ id: report.id, token: record.token, leaseMs: 0, ttlMs: HOUR_MS })
    if (thenExpire) {
      // A takeover is the one call that gives an unfinished record a new retention time.
      await this.store.takeOver({ id: report.id, token: randomUUID(), previousToken: record.token, leaseMs: 0, ttlMs: 1 })
      await outliveOneMillisecond()
    }
    return NOTHING
  }

  #controlRetention (): void {
    const shortening = <Result>(write: (completion: Completion) => Result) =>
      (completion: Completion) => write(this.#keepsAnswersBriefly ? { ...completion, ttlMs: 1 } : completion)
    const { store } = this
    store.complete = shortening(store.complete.bind(store))
    const begin = store.begin?.bind(store)
    if (begin === undefined) return
    store.begin = maxIdleMs => {
      const transaction = begin(maxIdleMs)
      return Object.assign(transaction, { commit: shortening(transaction.commit.bind(transaction)) })
    }
  }
}

const outliveOneMillisecond = () => new Promise(resolve => setTimeout(resolve, 4))

async function step ({ request, number }: Handler, name: string): Promise<Observation> {
  let called = false
  try {
    const by = await request.idempotency.step(name, () => {
      called = true
      return number
    })
    return { saw: called ? 'step called' : by === number ? 'own step recalled' : 'earlier step recalled', by }
  } catch (error) {
    if (called || error.code !== 'FST_IDEMPOTENCY_OWNERSHIP_LOST') throw error
    return { saw: 'step refused' }
  }
}

function observe (response: LightMyRequestResponse): Observation {
  const { error, by } = response.json()
  const status = response.statusCode
  return error !== undefined ? { saw: error, status } : { saw: 'idempotent-replayed' in response.headers ? 'replay' : 'answer', status, by }
}
