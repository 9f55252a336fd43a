import { setTimeout as sleep } from 'node:timers/promises'
import { type Exchange, nowMs, type Operation, UNKNOWN } from './history.js'
import { send } from './http.js'
import type { Random } from './random.js'
import { MISHAPS, secretOf } from './settings.js'

const PATIENCE_MS = 20_000
const LONGEST_BACKOFF_MS = 300
const RETRIED_STATUSES = new Set([0, 402, 409, 429])

/** Retrying clients behind a load balancer. Every request goes into its operation's history. */
export class Clients {
  /** While this is set, some requests tell their handler to fail or refuse. */
  causesMishaps = true
  readonly #ports: number[]
  readonly #inFlight: number[]
  readonly #signal: AbortSignal
  #sent = 0

  constructor (ports: number[], signal: AbortSignal) {
    this.#ports = ports
    this.#inFlight = ports.map(() => 0)
    this.#signal = signal
  }

  /** Sends one request until its answer is final, or the run is cut off. */
  async insist (operation: Operation, amount: number, random: Random, firstPatienceMs = PATIENCE_MS): Promise<Exchange> {
    for (let retries = 0; ; retries++) {
      const exchange = await this.sendOnce(operation, amount, random, retries === 0 ? firstPatienceMs : PATIENCE_MS)
      const { status, text } = exchange
      const mayChange = RETRIED_STATUSES.has(status) || (status >= 500 && text !== UNKNOWN)
      if (!mayChange || this.#signal.aborted) return exchange
      await sleep(random.between(1, Math.min(LONGEST_BACKOFF_MS, 20 * 2 ** retries)))
    }
  }

  async sendOnce (operation: Operation, amount: number, random: Random, patienceMs = PATIENCE_MS): Promise<Exchange> {
    // The less busy of two, so that a frozen instance does not collect every client.
    const [one, other] = [random.below(this.#ports.length), random.below(this.#ports.length)]
    const instance = this.#inFlight[one] <= this.#inFlight[other] ? one : other
    const number = this.#sent++
    const { kind, account, key, paymentId } = operation
    const path = { payment: '/payments', refund: `/payments/${paymentId}/refunds` }[kind] ?? `/${kind}`
    const mishap = MISHAPS[kind]
    const ending = this.causesMishaps && mishap !== undefined && random.chance(mishap.chance) ? random.pick(mishap.endings) : 'succeed'
    const headers = {
      authorization: `Bearer ${secretOf(account)}`,
      'content-type': 'application/json',
      'idempotency-key': key,
      'x-exchange': `${number}`,
      'x-ending': ending
    }
    // The recipient carries the key into the payment's row.
    const body = JSON.stringify(kind === 'payment' ? { amount, recipient: key } : { amount })

    const sentAtMs = nowMs()
    this.#inFlight[instance]++
    const { status, body: answer, replayed } = await send(this.#ports[instance], path, headers, body, patienceMs)
    this.#inFlight[instance]--

    const text = status < 300 ? answer : /"error":"(\w+)"/.exec(answer)?.[1] ?? answer
    const exchange: Exchange = { number, instance, amount, ending, sentAtMs, endedAtMs: nowMs(), status, text, replayed }
    operation.exchanges.push(exchange)
    return exchange
  }
}
