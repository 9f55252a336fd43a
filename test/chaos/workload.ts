import { setTimeout as sleep } from 'node:timers/promises'
import type { Clients } from './clients.js'
import { type Exchange, type Kind, type Operation, ORDER_KINDS } from './history.js'
import { type Random, randomFor } from './random.js'
import { ACCOUNTS, LEASE_MS, PLAIN_HANDLER_MS, type Store } from './settings.js'

/** The share of keys for each added route. The rest are payments, and their refunds. */
export type Mix = Partial<Record<Kind, number>>

const ON_BOTH_STORES: Mix = { plain: 0.03, failing: 0.08, steps: 0.08 }
export const USUAL_MIX: Record<Store, Mix> = {
  postgres: { ...ON_BOTH_STORES, record: 0.1, defer: 0.25, order: 0.05, txOrder: 0.05 },
  redis: ON_BOTH_STORES
}

const CHANCE_OF = { duplicates: 0.15, changedBody: 0.05, hangingUp: 0.05, refunds: 0.05, lateRetry: 0.1 }
// The other orders' clients do retry, so that retries race with `resume`.
const SHARE_OF_ORDERS_NEVER_RETRIED = 0.7
const LATE_RETRY_REACH = 3000
const REFUNDS_PER_PAYMENT = 3

/** Decides what the clients ask for. */
export class Workload {
  readonly operations: Operation[] = []
  readonly #clients: Clients
  readonly #seed: number
  readonly #mix: Mix
  #turns = 0

  constructor (clients: Clients, seed: number, mix: Mix) {
    this.#clients = clients
    this.#seed = seed
    this.#mix = mix
  }

  /** Uses one new key to its end. Every account sends the same key texts with the same bodies. */
  async next (): Promise<void> {
    const turn = this.#turns++
    const account = ACCOUNTS[turn % ACCOUNTS.length]
    const key = `key-${Math.floor(turn / ACCOUNTS.length)}`
    const shared = randomFor(`${this.#seed}/${key}`)
    const kind = this.#pickKind(shared)
    const random = randomFor(`${this.#seed}/${key}/${account}`)

    const neverRetries = ORDER_KINDS.includes(kind) && random.chance(SHARE_OF_ORDERS_NEVER_RETRIED)
    const answers = await this.#perform({ kind, account, key, neverRetries, exchanges: [] }, shared.between(100, 999), random)
    const paid = answers.find(({ status }) => status === 201)
    if (kind === 'payment' && paid !== undefined && random.chance(CHANCE_OF.refunds)) await this.#refund(account, key, paid, random)
    if (random.chance(CHANCE_OF.lateRetry)) await this.#retryEarlier(random)
  }

  /** Asks once more for each request that was sent under this key, the first one first. */
  async askAgain (operation: Operation): Promise<void> {
    const random = randomFor(`${this.#seed}/${operation.key}/${operation.account}/again`)
    for (const amount of new Set(operation.exchanges.map(({ amount }) => amount))) await this.#clients.insist(operation, amount, random)
  }

  #pickKind (random: Random): Kind {
    let left = random.fraction()
    for (const [kind, share] of Object.entries(this.#mix)) {
      left -= share
      if (left < 0) return kind as Kind
    }
    return 'payment'
  }

  #perform (operation: Operation, amount: number, random: Random): Promise<Exchange[]> {
    this.operations.push(operation)
    const isPlain = operation.kind === 'plain'
    const later = async (sentAmount: number) => {
      const delayMs = isPlain ? random.below(PLAIN_HANDLER_MS + LEASE_MS / 2) : random.pick([0, 0, 5, 50])
      if (delayMs > 0) await sleep(delayMs)
      return this.#clients.insist(operation, sentAmount, random)
    }

    const patienceMs = random.chance(CHANCE_OF.hangingUp) ? random.between(1, 40) : undefined
    if (operation.neverRetries) return Promise.all([this.#clients.sendOnce(operation, amount, random, patienceMs)])
    const requests = [this.#clients.insist(operation, amount, random, patienceMs)]
    const duplicates = isPlain || random.chance(CHANCE_OF.duplicates) ? random.between(1, 3) : 0
    for (let i = 0; i < duplicates; i++) requests.push(later(amount))
    if (random.chance(CHANCE_OF.changedBody)) requests.push(later(amount + 1))
    return Promise.all(requests)
  }

  /** Racing refunds of which only two fit. No two amounts are equal, changed ones included, so a row shows its key. */
  async #refund (account: string, key: string, payment: Exchange, random: Random): Promise<void> {
    const { paymentId } = JSON.parse(payment.text)
    await Promise.all(Array.from({ length: REFUNDS_PER_PAYMENT }, (_, i) => {
      const refund: Operation = { kind: 'refund', account, key: `${key}-refund-${i}`, paymentId, exchanges: [] }
      return this.#perform(refund, Math.floor(payment.amount * 0.4) + 2 * i, random)
    }))
  }

  async #retryEarlier (random: Random): Promise<void> {
    const operation = this.operations.at(-1 - random.below(Math.min(LATE_RETRY_REACH, this.operations.length)))
    if (operation.neverRetries || operation.exchanges.length === 0) return
    await this.#clients.insist(operation, random.pick(operation.exchanges).amount, random)
  }
}
