import { setTimeout as sleep } from 'node:timers/promises'
import { until } from '../support/until.js'
import { chargesWithoutOrder } from './checker.js'
import { Clients } from './clients.js'
import { Faults } from './faults.js'
import { type Effect, type FaultKind, type History, nowMs, type Operation, UNKNOWN } from './history.js'
import { send } from './http.js'
import type { Sabotage } from './sabotage.js'
import { LEASE_MS, PLAIN_HANDLER_MS, type Store } from './settings.js'
import { setStage } from './stage.js'
import { watchStalls } from './stalls.js'
import { type Mix, USUAL_MIX, Workload } from './workload.js'

export interface ChaosOptions {
  store: Store
  seed: number
  /** The run goes on until it has reached both of these. */
  keys: number
  faults: number
  /** After this long clients stop retrying, and what is still open counts as unsettled. */
  limitMs: number
  /** How long after the faults `resume` may take to finish every order. Default: a minute. */
  resumeLimitMs?: number
  clients?: number
  mix?: Mix
  /** The kinds of fault to inject. Default: all that the store has. */
  faultKinds?: FaultKind[]
  /** Gives the instances `encryptionKeys`, as they are halfway through a rotation. */
  encrypt?: boolean
  sabotage?: Sabotage
  onProgress? (keys: number, faults: number): void
}

const LEAST_GAP_BETWEEN_FAULTS_MS = 300
const RECONCILE_LIMIT_MS = 120_000
const RESUME_LIMIT_MS = 60_000
const ORDER_POLL_MS = 500

/**
 * Runs clients under faults, lets the faults end, waits for `resume`, and asks for every key again. An operator then
 * resolves the listed keys, and those whose outcome was unknown are asked for once more. It returns what happened.
 */
export async function runChaos (options: ChaosOptions): Promise<History> {
  const cleanups: Array<() => unknown> = []
  try {
    return await perform(await setStage(options, cleanups), options, cleanups)
  } finally {
    for (const cleanup of cleanups.reverse()) await cleanup()
  }
}

async function perform (
  stage: Awaited<ReturnType<typeof setStage>>, options: ChaosOptions, cleanups: Array<() => unknown>
): Promise<History> {
  const { seed, clients: clientCount = 192, mix = USUAL_MIX[options.store] } = options
  const ending = new AbortController()
  const { signal } = ending
  const limit = setTimeout(() => ending.abort(), options.limitMs)
  cleanups.push(() => {
    clearTimeout(limit)
    ending.abort()
  })

  const ports = stage.instances.map(({ port }) => port)
  const stalls = ports.map((port, instance) => watchStalls(port, instance, signal))
  const clients = new Clients(ports, signal)
  const workload = new Workload(clients, seed, mix)
  const { operations } = workload
  const faults = new Faults(stage, seed, options.faultKinds)
  const onEachClient = (work: () => Promise<void>) => Promise.all(Array.from({ length: clientCount }, work))
  function askAgain (some: Operation[]) {
    const unasked = some.values()
    return onEachClient(async () => {
      for (const operation of unasked) if (!signal.aborted) await workload.askAgain(operation)
    })
  }

  let isCalm = false
  const isDone = () => signal.aborted || (isCalm && operations.length >= options.keys)
  const load = onEachClient(async () => {
    while (!isDone()) await workload.next()
  })

  // Faults are spread over the keys, so that a fast machine has as many faults under load as a slow one.
  while (!signal.aborted && faults.log.length < options.faults) {
    await sleep(LEAST_GAP_BETWEEN_FAULTS_MS)
    while (!signal.aborted && operations.length < options.keys * faults.log.length / options.faults) await sleep(20)
    await faults.next()
    options.onProgress?.(operations.length, faults.log.length)
  }
  await faults.healed()
  isCalm = true
  await load

  // Handlers whose clients have hung up may still be at work.
  const plainHoldsMs = PLAIN_HANDLER_MS + LEASE_MS
  await sleep(plainHoldsMs)
  const effectsBeforeAskingAgain = await waitForOrders(stage.readEffects, options.resumeLimitMs ?? RESUME_LIMIT_MS)
  const calmAtMs = nowMs()
  await askAgain(operations)

  const { body } = await until(async () => {
    const answer = await send(ports[0], '/reconcile', { 'content-type': 'application/json' }, '{}', RECONCILE_LIMIT_MS)
    return answer.status === 200 && answer
  }, RECONCILE_LIMIT_MS)
  const reconciled = { ...JSON.parse(body), atMs: nowMs() }
  clients.causesMishaps = false
  await askAgain(operations.filter(({ exchanges }) => exchanges.some(({ text }) => text === UNKNOWN)))
  ending.abort()

  return {
    operations,
    faults: [...faults.log, ...(await Promise.all(stalls)).flat()],
    effects: await stage.readEffects(),
    effectsBeforeAskingAgain,
    calmAtMs,
    reconciled,
    plainHoldsMs,
    crashes: stage.instances.flatMap(({ crashes }) => crashes)
  }
}

/** Resolves to the effects as soon as every charge has an order, or as they are after `limitMs`. */
async function waitForOrders (readEffects: () => Promise<Effect[]>, limitMs: number): Promise<Effect[]> {
  const deadlineMs = nowMs() + limitMs
  for (;;) {
    const effects = await readEffects()
    if (chargesWithoutOrder(effects).length === 0 || nowMs() > deadlineMs) return effects
    await sleep(ORDER_POLL_MS)
  }
}
