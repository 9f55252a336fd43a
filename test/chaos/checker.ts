// Judges a run from what clients saw and what took effect. It never looks at the idempotency store.
import {
  type Effect, type Ending, type Exchange, type Fault, type History, type Kind, type Operation, ORDER_KINDS, UNKNOWN
} from './history.js'
import { STEPS } from './settings.js'

export type Rule =
  | 'effect repeated' | 'effect without request' | 'success without effect' | 'successes differ' | "another account's answer"
  | 'refunds exceed payment' | 'refusal without cause' | 'unknown without cause' | 'unexpected answer' | 'unsettled'
  | 'failure not kept' | 'failed write committed' | 'commit failed without cause' | 'unresolved' | 'process crashed'
  | 'charge without order' | 'order without charge'

export interface Violation {
  rule: Rule
  evidence: unknown
}

/** Keys that met one of the documented limits of the promise. */
export interface Allowances {
  /** Their outcome was unknown until the operator acted, because their handler had failed. */
  unknownAfterFailure: number
  /** The same, because their process had been killed. */
  unknownAfterKill: number
  /** After a wipe the steps route charged for a changed body too. */
  repeatedAfterWipe: number
  /** After a wipe a changed body took the key, so the first request gets 422 in place of its answer. */
  displacedAfterWipe: number
}

const REUSED = 'idempotency_key_reused'
const EXCEEDS = 'refund_exceeds_payment'
const COMMIT_FAILED = 'idempotency_commit_failed'
const THROWN = '500 internal_error'
const ON_ANY_ROUTE = ['409 idempotency_key_in_progress', `422 ${REUSED}`, '503 idempotency_store_unavailable']
const ON_SERVICE_ROUTE = ['503 database_unavailable', `500 ${COMMIT_FAILED}`]
const ON_ROUTE: Record<Kind, string[]> = {
  payment: ON_SERVICE_ROUTE,
  refund: [...ON_SERVICE_ROUTE, `422 ${EXCEEDS}`],
  // A step throws if its attempt has lost the key or its database is down, and that is answered as any error is.
  steps: [THROWN],
  record: [THROWN],
  order: [THROWN],
  txOrder: [THROWN, `500 ${COMMIT_FAILED}`],
  defer: [`500 ${COMMIT_FAILED}`],
  plain: [`500 ${UNKNOWN}`],
  failing: [`500 ${UNKNOWN}`]
}

/** What a client gets when its own handler ran and ended in each of these ways. */
const OWN_ANSWER: Partial<Record<Ending, string>> = {
  throw: THROWN,
  'throw sdk 429': '429 invalid_request',
  'answer 504': '504 timed_out',
  'throw first': THROWN,
  'throw own 429': '429 invalid_request',
  release: '402 payment_required'
}
/** The failing route must keep the key after these endings. The others are refusals, which free it. */
const FAILURES: Ending[] = ['throw', 'throw sdk 429', 'answer 504', 'throw first']
const NEVER_COMMITS: Ending[] = ['roll back', 'bad statement']

export function check (history: History): { violations: Violation[], allowances: Allowances } {
  const violations: Violation[] = history.crashes.map(output => ({ rule: 'process crashed', evidence: output }))
  const allowances: Allowances = { unknownAfterFailure: 0, unknownAfterKill: 0, repeatedAfterWipe: 0, displacedAfterWipe: 0 }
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
  // A retry would finish the order too, so this looks at the effects from before the keys were asked for again.
  for (const charge of chargesWithoutOrder(history.effectsBeforeAskingAgain)) {
    violations.push({ rule: 'charge without order', evidence: charge })
  }
  return { violations, allowances }
}

export function chargesWithoutOrder (effects: Effect[]): Effect[] {
  const ordered = new Set(effects.map(({ chargeId }) => chargeId))
  return effects.filter(({ kind, step, id }) => ORDER_KINDS.includes(kind) && step === 'charge' && !ordered.has(id))
}

const overlaps = (fault: Fault, fromMs: number, untilMs: number) => fault.fromMs <= untilMs && fault.untilMs >= fromMs
const pairsOf = <T>(items: T[]) => items.flatMap((one, index) => items.slice(index + 1).map(other => [one, other] as const))
const nameOf = ({ kind, account, key }: Operation | Effect) => `${kind} ${account} ${key}`
const gotOwnAnswer = ({ status, text, ending }: Exchange) => `${status} ${text}` === OWN_ANSWER[ending]
const mayHaveArrived = ({ status, text }: Exchange) => status === 0 && text !== 'ECONNREFUSED'
const isFinal = (exchange?: Exchange) => exchange?.status === 201 || [UNKNOWN, REUSED, EXCEEDS].includes(exchange?.text)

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

  wasWipedDuring (exchanges: Exchange[]): boolean {
    const fromMs = Math.min(...exchanges.map(({ sentAtMs }) => sentAtMs))
    const untilMs = Math.max(...exchanges.map(({ endedAtMs }) => endedAtMs))
    return this.#wipes.some(wipe => overlaps(wipe, fromMs, untilMs))
  }

  /** The faults that hit the instance which got this request. A wipe deletes records, and delays nothing. */
  faultsOn (exchange: Exchange): Fault[] {
    return this.history.faults.filter(({ kind, instance = exchange.instance }) => kind !== 'wipe' && instance === exchange.instance)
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
    this.#checkOrdersArePaid()
    this.#checkSuccessesAgree()
    for (const exchange of this.#exchanges) this.#checkAnswer(exchange)
    this.#checkFailuresKept()
    this.#checkSettled()
  }

  #require (holds: boolean, rule: Rule): void {
    if (!holds) this.broken.add(rule)
  }

  #checkEffects (): void {
    const neverCommits = this.operation.kind === 'txOrder' ? ['throw'] : NEVER_COMMITS
    for (const { exchange } of this.effects) {
      const cause = this.#exchanges.find(({ number }) => number === exchange)
      this.#require(!neverCommits.includes(cause?.ending), 'failed write committed')
    }

    const repeats = pairsOf(this.effects).filter(([one, other]) => one.step === other.step || one.amount !== other.amount)
    if (repeats.length === 0) return
    // A charge has no time, so a wipe at any point in the key's history counts.
    const isExcused = repeats.every(pair => this.#mayRepeat(...pair)) && this.#wasWipedDuring(this.#exchanges)
    if (isExcused) this.allowed.add('repeatedAfterWipe')
    else this.broken.add('effect repeated')
  }

  #checkOrdersArePaid (): void {
    for (const { chargeId } of this.effects.filter(({ step }) => step === 'order')) {
      this.#require(this.effects.some(({ step, id }) => step === 'charge' && id === chargeId), 'order without charge')
    }
  }

  /** Step keys are derived from the request, so only the record stops a changed body from being charged as well. */
  #mayRepeat (one: { amount: number }, other: { amount: number }): boolean {
    return this.operation.kind === 'steps' && one.amount !== other.amount
  }

  /** The plain and the failing route keep their keys in the replicated Redis, which is never wiped. */
  #wasWipedDuring (exchanges: Exchange[]): boolean {
    return !['plain', 'failing'].includes(this.operation.kind) && this.world.wasWipedDuring(exchanges)
  }

  #checkSuccessesAgree (): void {
    for (const [one, other] of pairsOf(this.#successes)) {
      this.#require(one.text === other.text || (this.#mayRepeat(one, other) && this.#wasWipedDuring([one, other])), 'successes differ')
    }
  }

  #checkAnswer (exchange: Exchange): void {
    const { status, text, amount, ending, sentAtMs, endedAtMs } = exchange
    if (status === 201) return this.#checkSuccess(exchange)
    const isExpected = [...ON_ANY_ROUTE, ...ON_ROUTE[this.operation.kind]].includes(`${status} ${text}`)
    this.#require(status === 0 || isExpected || (gotOwnAnswer(exchange) && !exchange.replayed), 'unexpected answer')

    if (text === UNKNOWN) {
      this.#require(this.#failureExplains(exchange) || this.#faultExplains(exchange, () => true), 'unknown without cause')
    }
    if (text === COMMIT_FAILED && ending !== 'bad statement') {
      // One request's bad statement must not fail the others that shared its commit.
      const hadFault = this.world.faultsOn(exchange).some(fault => overlaps(fault, sentAtMs, endedAtMs))
      this.#require(hadFault, 'commit failed without cause')
    }
    if (text === EXCEEDS) this.#require(amount > this.world.leftOf(this.operation.paymentId), 'refusal without cause')
    if (text === REUSED) {
      const hasRival = this.#exchanges.some(rival => rival.amount !== amount && rival.sentAtMs <= endedAtMs)
      const hadWon = this.#successes.some(success =>
        success.amount === amount && success.endedAtMs < sentAtMs && !this.#wasWipedDuring([success, exchange]))
      this.#require(hasRival && !hadWon, 'refusal without cause')
    }
  }

  /** After a failure, and until the operator acts, no other request runs the failing route's handler or succeeds. */
  #checkFailuresKept (): void {
    if (this.operation.kind !== 'failing') return
    const exchanges = this.#exchanges.filter(({ sentAtMs }) => sentAtMs < this.world.history.reconciled.atMs)
    for (const failure of exchanges.filter(exchange => gotOwnAnswer(exchange) && FAILURES.includes(exchange.ending))) {
      const later = exchanges.filter(({ sentAtMs }) => sentAtMs > failure.endedAtMs)
      this.#require(!later.some(exchange => exchange.status === 201 || gotOwnAnswer(exchange)), 'failure not kept')
    }
  }

  #checkSuccess ({ text, amount }: Exchange): void {
    const { kind, account } = this.operation
    const body = JSON.parse(text)
    const idsByKind = { payment: [body.paymentId], refund: [body.refundId], steps: STEPS.map(step => body[step]) }
    const ids: string[] = idsByKind[kind] ?? (ORDER_KINDS.includes(kind) ? [body.id, body.chargeId] : [body.id])
    for (const effect of ids.map(id => this.world.effect(id))) {
      if (effect !== undefined && effect.account !== account) this.broken.add("another account's answer")
      else this.#require(this.effects.includes(effect) && effect.amount === amount && body.amount === amount, 'success without effect')
    }
  }

  /** The same request was told to fail, and its handler ran or may have. */
  #failureExplains (unknown: Exchange): boolean {
    return this.#exchanges.some(exchange => FAILURES.includes(exchange.ending) && exchange.amount === unknown.amount &&
      exchange.sentAtMs <= unknown.endedAtMs && (gotOwnAnswer(exchange) || mayHaveArrived(exchange)))
  }

  /** A fault hit the instance of a request that could have owned the key, while it could have. */
  #faultExplains (unknown: Exchange, counts: (fault: Fault, owner: Exchange) => boolean): boolean {
    const mayHaveOwned = (exchange: Exchange) => mayHaveArrived(exchange) || exchange.status === 503 || gotOwnAnswer(exchange) ||
      this.effects.some(effect => effect.exchange === exchange.number)
    const owners = this.#exchanges.filter(exchange => mayHaveOwned(exchange) && exchange.sentAtMs <= unknown.endedAtMs)
    return owners.some(owner => {
      const heldUntilMs = Math.min(unknown.endedAtMs, owner.endedAtMs + (owner.status === 201 ? 0 : this.world.history.plainHoldsMs))
      const suffered = this.world.faultsOn(owner)
      return suffered.some(fault => overlaps(fault, owner.sentAtMs, heldUntilMs)) && suffered.some(fault => counts(fault, owner))
    })
  }

  /** For each body that was ever sent under the key, the last request with it that was sent in this period. */
  #lastSent (fromMs: number, untilMs: number): Array<Exchange | undefined> {
    const inPeriod = this.#exchanges.filter(({ sentAtMs }) => sentAtMs >= fromMs && sentAtMs < untilMs)
    const amounts = [...new Set(this.#exchanges.map(({ amount }) => amount))]
    return amounts.map(amount => inPeriod.findLast(exchange => exchange.amount === amount))
  }

  /** Once faults stop, each request gets a final answer, and whatever took effect is reported. */
  #checkSettled (): void {
    const { calmAtMs, reconciled } = this.world.history
    const finals = this.#lastSent(calmAtMs, reconciled.atMs)
    if (!finals.every(isFinal)) return this.#require(false, 'unsettled')
    if (finals.some(({ status }) => status === 201)) return

    const unknown = finals.find(({ text }) => text === UNKNOWN)
    if (unknown !== undefined) {
      this.#checkLastingUnknown(unknown)
    } else if (this.effects.length > 0 && finals.length > 1 && this.#wasWipedDuring(this.#exchanges)) {
      this.allowed.add('displacedAfterWipe')
    } else {
      this.#require(this.effects.length === 0 && finals.some(({ text }) => text === EXCEEDS), 'unsettled')
    }
  }

  /** An owner that lives and does not fail finishes in the end. Any other key is listed, so the operator resolves it. */
  #checkLastingUnknown (unknown: Exchange): void {
    const isKill = (fault: Fault, owner: Exchange) => fault.kind === 'kill' && fault.untilMs >= owner.sentAtMs
    if (this.#failureExplains(unknown)) this.allowed.add('unknownAfterFailure')
    else if (this.#faultExplains(unknown, isKill)) this.allowed.add('unknownAfterKill')
    else this.broken.add('unsettled')

    const resolved = this.#lastSent(this.world.history.reconciled.atMs, Infinity)
    this.#require(resolved.some(exchange => exchange?.status === 201), 'unresolved')
  }
}
