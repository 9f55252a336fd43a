// Judges a run from what clients saw and what took effect. It never looks at the idempotency store.
import type { Effect, Exchange, Fault, History, Operation } from './history.js'
import { STEPS } from './settings.js'

export type Rule =
  | 'effect repeated' | 'effect without request' | 'success without effect' | 'successes differ' | "another account's answer"
  | 'refunds exceed payment' | 'refusal without cause' | 'unknown without fault' | 'unexpected answer' | 'unsettled' | 'process crashed'

export interface Violation {
  rule: Rule
  evidence: unknown
}

/** Keys that kept the promise only as far as it goes. */
export interface Allowances {
  /** Left as "outcome unknown" for good, after their process was killed. */
  unknown: number
  /** With no constraint behind them, they took effect again after Redis was wiped. */
  repeatedAfterWipe: number
  /** After a wipe a changed body took the key, so the first request gets 422 in place of its answer. */
  displacedAfterWipe: number
}

const UNKNOWN = 'idempotency_outcome_unknown'
const REUSED = 'idempotency_key_reused'
const EXCEEDS = 'refund_exceeds_payment'
const PASSING = new Set(['409 idempotency_key_in_progress', '503 idempotency_store_unavailable', '503 database_unavailable', '500 idempotency_commit_failed'])
// A step that finds its attempt fenced out throws, and the service answers as for any error.
const OWN_REFUSAL = { payment: null, refund: `422 ${EXCEEDS}`, steps: '500 internal_error', plain: `500 ${UNKNOWN}` }

export function check (history: History): { violations: Violation[], allowances: Allowances } {
  const violations: Violation[] = history.crashes.map(output => ({ rule: 'process crashed', evidence: output }))
  const allowances: Allowances = { unknown: 0, repeatedAfterWipe: 0, displacedAfterWipe: 0 }
  const world = new World(history)

  const unclaimed = new Set(history.effects)
  for (const operation of history.operations) {
    const effects = world.effectsOf(operation)
    for (const effect of effects) unclaimed.delete(effect)
    const verdict = new Verdict(world, operation, effects)
    for (const rule of verdict.broken) violations.push({ rule, evidence: { ...operation, effects } })
    for (const allowance of verdict.allowed) allowances[allowance]++
  }
  for (const effect of unclaimed) violations.push({ rule: 'effect without request', evidence: effect })
  for (const payment of history.effects.filter(({ kind }) => kind === 'payment')) {
    if (world.leftOf(payment.id) < 0) violations.push({ rule: 'refunds exceed payment', evidence: payment })
  }
  return { violations, allowances }
}

const overlaps = (fault: Fault, fromMs: number, untilMs: number) => fault.fromMs <= untilMs && fault.untilMs >= fromMs
const pairsOf = <T>(items: T[]) => items.flatMap((one, index) => items.slice(index + 1).map(other => [one, other] as const))
const nameOf = ({ kind, account, key }: Operation | Effect) => `${kind} ${account} ${key}`

/** The history, indexed. */
class World {
  readonly #byId = new Map<string, Effect>()
  readonly #byOwner = new Map<string, Effect[]>()
  readonly #wipes: Fault[]

  constructor (readonly history: History) {
    this.#wipes = history.faults.filter(({ kind }) => kind === 'wipe')
    for (const effect of history.effects) {
      const owner = effect.paymentId ?? nameOf(effect)
      this.#byId.set(effect.id, effect)
      this.#byOwner.set(owner, [...this.#byOwner.get(owner) ?? [], effect])
    }
  }

  effect (id: string): Effect | undefined {
    return this.#byId.get(id)
  }

  effectsOf (operation: Operation): Effect[] {
    const owned = this.#byOwner.get(operation.paymentId ?? nameOf(operation)) ?? []
    return owned.filter(({ amount }) => operation.exchanges.some(exchange => exchange.amount === amount))
  }

  leftOf (paymentId: string): number {
    return (this.#byOwner.get(paymentId) ?? []).reduce((left, refund) => left - refund.amount, this.effect(paymentId)?.amount)
  }

  wipesBetween (fromMs: number, untilMs: number): number {
    return this.#wipes.filter(wipe => overlaps(wipe, fromMs, untilMs)).length
  }
}

/** What one key's history breaks, and what it is allowed. */
class Verdict {
  readonly broken = new Set<Rule>()
  readonly allowed = new Set<keyof Allowances>()
  readonly #exchanges: Exchange[]
  readonly #successes: Exchange[]

  constructor (private readonly world: World, private readonly operation: Operation, private readonly effects: Effect[]) {
    this.#exchanges = operation.exchanges
    this.#successes = operation.exchanges.filter(({ status }) => status === 201)
    this.#checkEffects()
    this.#checkSuccessesAgree()
    for (const exchange of this.#exchanges) this.#checkAnswer(exchange)
    this.#checkSettled()
  }

  #require (holds: boolean, rule: Rule): void {
    if (!holds) this.broken.add(rule)
  }

  #checkEffects (): void {
    const repeats = pairsOf(this.effects).filter(([one, other]) => one.step === other.step || one.amount !== other.amount)
    if (repeats.length === 0) return
    const explained = repeats.every(pair => this.#mayRepeat(...pair) && this.#wipesDuring(pair) > 0) &&
      // Each wipe buys one more run.
      (this.operation.kind !== 'plain' || this.#wipesDuring(this.effects) >= this.effects.length - 1)
    if (explained) this.allowed.add('repeatedAfterWipe')
    else this.broken.add('effect repeated')
  }

  /** Rows are tied to their key, and charges to their request. Only the record protects anything else from a wipe. */
  #mayRepeat (one: { amount: number }, other: { amount: number }): boolean {
    return this.operation.kind === 'plain' || (this.operation.kind === 'steps' && one.amount !== other.amount)
  }

  /** From the first of the requests behind these effects, to the last effect. A charge is not timed, so all requests count. */
  #wipesDuring (effects: readonly Effect[]): number {
    const periods = effects.flatMap(({ exchange, atMs }) => exchange === undefined
      ? this.#exchanges
      : [{ sentAtMs: this.#exchanges.find(({ number }) => number === exchange).sentAtMs, endedAtMs: atMs }])
    return this.world.wipesBetween(...spanOf(periods))
  }

  #checkSuccessesAgree (): void {
    for (const [one, other] of pairsOf(this.#successes)) {
      if (one.text === other.text) continue
      this.#require(this.#mayRepeat(one, other) && this.world.wipesBetween(...spanOf([one, other])) > 0, 'successes differ')
    }
  }

  #checkAnswer (exchange: Exchange): void {
    const { status, text, amount } = exchange
    const answer = `${status} ${text}`
    if (status === 201) return this.#checkSuccess(exchange)
    this.#require(status === 0 || PASSING.has(answer) || answer === `422 ${REUSED}` || answer === OWN_REFUSAL[this.operation.kind], 'unexpected answer')

    if (text === UNKNOWN) this.#require(this.#faultExplains(exchange, () => true), 'unknown without fault')
    if (text === EXCEEDS) this.#require(amount > this.world.leftOf(this.operation.paymentId), 'refusal without cause')
    if (text === REUSED) {
      const hasRival = this.#exchanges.some(rival => rival.amount !== amount && rival.sentAtMs <= exchange.endedAtMs)
      const hadWon = this.#successes.some(success => success.amount === amount && success.endedAtMs < exchange.sentAtMs &&
        this.world.wipesBetween(success.sentAtMs, exchange.endedAtMs) === 0)
      this.#require(hasRival && !hadWon, 'refusal without cause')
    }
  }

  #checkSuccess ({ text, amount }: Exchange): void {
    const { kind, account } = this.operation
    const body = JSON.parse(text)
    const ids: string[] = { payment: [body.paymentId], refund: [body.refundId], steps: STEPS.map(step => body[step]), plain: [body.id] }[kind]
    for (const effect of ids.map(id => this.world.effect(id))) {
      if (effect !== undefined && effect.account !== account) this.broken.add("another account's answer")
      else this.#require(this.effects.includes(effect) && effect.amount === amount && body.amount === amount, 'success without effect')
    }
  }

  /** The fault must have hit the instance of a request that could have owned the key, while it could have. */
  #faultExplains (unknown: Exchange, counts: (fault: Fault, owner: Exchange) => boolean): boolean {
    const { faults, plainHoldsMs } = this.world.history
    // A request that ran is an owner whatever it was told, as when a wipe has since given its key to another.
    const mayHaveOwned = ({ status, text, number }: Exchange) =>
      (status === 0 && text !== 'ECONNREFUSED') || status === 503 || this.effects.some(({ exchange }) => exchange === number)
    const owners = this.#exchanges.filter(exchange => mayHaveOwned(exchange) && exchange.sentAtMs <= unknown.endedAtMs)
    return owners.some(owner => {
      const heldUntilMs = Math.min(unknown.endedAtMs, owner.endedAtMs + (owner.status === 201 ? 0 : plainHoldsMs))
      const suffered = faults.filter(({ kind, instance = owner.instance }) => kind !== 'wipe' && instance === owner.instance)
      return suffered.some(fault => overlaps(fault, owner.sentAtMs, heldUntilMs)) && suffered.some(fault => counts(fault, owner))
    })
  }

  /** Once faults stop, each request gets a final answer, and whatever took effect is reported. */
  #checkSettled (): void {
    const { calmAtMs } = this.world.history
    const finals = [...new Set(this.#exchanges.map(({ amount }) => amount))]
      .map(amount => this.#exchanges.findLast(exchange => exchange.amount === amount && exchange.sentAtMs >= calmAtMs))
    const isFinal = (exchange?: Exchange) => exchange?.status === 201 || [UNKNOWN, REUSED, EXCEEDS].includes(exchange?.text)
    if (!finals.every(isFinal)) return this.#require(false, 'unsettled')
    if (finals.some(({ status }) => status === 201)) return

    const unknown = finals.find(({ text }) => text === UNKNOWN)
    if (unknown !== undefined) {
      // An owner that lives finishes in the end.
      this.#require(this.#faultExplains(unknown, (fault, owner) => fault.kind === 'kill' && fault.untilMs >= owner.sentAtMs), 'unsettled')
      this.allowed.add('unknown')
    } else if (this.effects.length > 0 && finals.length > 1 && this.world.wipesBetween(...spanOf(this.#exchanges)) > 0) {
      this.allowed.add('displacedAfterWipe')
    } else {
      this.#require(this.effects.length === 0 && finals.some(({ text }) => text === EXCEEDS), 'unsettled')
    }
  }
}

function spanOf (periods: Array<{ sentAtMs: number, endedAtMs: number }>): [fromMs: number, untilMs: number] {
  return [Math.min(...periods.map(({ sentAtMs }) => sentAtMs)), Math.max(...periods.map(({ endedAtMs }) => endedAtMs))]
}
