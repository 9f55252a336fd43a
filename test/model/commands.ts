import fc from 'fast-check'

/** The plugin's options that the model knows. One that is left out has its default. */
export interface Options {
  onFailure?: 'keep' | 'release'
  onAbandoned?: 'refuse' | 'rerun'
  transactional?: boolean
  ttlMs?: number
  unresolvedTtlMs?: number
}

/** How work reaches the plugin: as a request to a route, or as a call to `fastify.idempotency.run`. */
export type Entry = 'http' | 'run'

/** How a handler ends: it sends this status, or throws an error that has it. Under `run` the status is only data. */
export interface Ending {
  status: number
  /** An `sdk` error carries the status of another server. The other two are the app's own. */
  throws?: 'sdk' | 'http-errors' | 'fastify'
}

export const INSTANCES = 3
export const CALLERS = ['north', 'south']
export const DAY_MS = 86_400_000

// Mostly one caller and one body, since the interesting histories are those of one request.
const caller = fc.constantFrom('north', 'north', 'north', 'north', 'south')
const amount = fc.constantFrom(10, 10, 10, 10, 20)
const instance = fc.nat(INSTANCES - 1)
/** An index into the handlers that are running, modulo their number. */
const handler = fc.nat(5)

const ending: fc.Arbitrary<Ending> = fc.oneof(
  fc.record({ status: fc.constantFrom(201, 201, 402) }),
  fc.record({ status: fc.constantFrom(401, 408, 409, 429, 504) }),
  fc.record({ status: fc.constantFrom(401, 402, 403, 409, 429, 429, 500, 500), throws: fc.constant('sdk') }),
  fc.record({ status: fc.constantFrom(403, 408, 429, 429, 503), throws: fc.constantFrom('http-errors', 'fastify') })
)

function command<Kind extends string, Fields> (
  weight: number, kind: Kind, fields: { [Name in keyof Fields]: fc.Arbitrary<Fields[Name]> }
) {
  return { weight, arbitrary: fc.record<Fields>(fields).map(values => ({ kind, ...values })) }
}

const anyCommand = (entry: Entry) => fc.oneof(
  command(22, 'send', { caller, amount, instance }),
  command(16, 'step', { handler, name: fc.constantFrom('hold', 'capture', 'book'), isCutOff: fc.boolean() }),
  // Under `run`, this is the only way to refuse.
  command(entry === 'run' ? 5 : 1, 'callRelease', { handler }),
  // An answer that this stores is then left alone for `thenDays`.
  command(12, 'end', { handler, ending, thenDays: fc.constantFrom(0, 1, 40, 40) }),
  // A key with no answer has been left alone for `days`, so its lease has lapsed and it may have expired.
  command(10, 'neglect', { caller, days: fc.constantFrom(0, 0, 0, 2, 29, 30, 40) }),
  command(3, 'release', { caller, instance }),
  command(1, 'settle', { caller, instance })
)

export type Command = ReturnType<typeof anyCommand> extends fc.Arbitrary<infer Value> ? Value : never

export const histories = (entry: Entry) => fc.noBias(fc.array(anyCommand(entry), { maxLength: 50, size: 'max' }))

const SEND: Command = { kind: 'send', caller: 'north', amount: 10, instance: 0 }
const LAPSE: Command = { kind: 'neglect', caller: 'north', days: 0 }
const operator = (kind: 'release' | 'settle'): Command => ({ kind, caller: 'north', instance: 1 })
const callRelease = (handler = 0): Command => ({ kind: 'callRelease', handler })
const step = (name: 'hold' | 'capture', isCutOff = false): Command => ({ kind: 'step', handler: 0, name, isCutOff })
const end = (status: number, handler = 0): Command => ({ kind: 'end', handler, ending: { status }, thenDays: 0 })

/** Histories that matter and that chance seldom makes. They are run before the random ones. */
export const RARE_HISTORIES: Command[][] = [
  [SEND, step('hold', true), end(429), { ...SEND, amount: 20 }, SEND, step('hold'), end(201)],
  [SEND, step('hold', true), callRelease(), end(201), { ...SEND, amount: 20 }, SEND, end(201)],
  [SEND, step('hold'), callRelease(), end(201), SEND, step('hold'), end(201)],
  [SEND, step('hold', true), end(504), { ...SEND, amount: 20 }, SEND, step('hold'), end(429), SEND],
  [SEND, LAPSE, operator('release'), step('hold'), step('capture')],
  [SEND, LAPSE, { ...SEND, instance: 2 }, callRelease(1), end(201, 1)],
  [SEND, LAPSE, operator('settle'), operator('release'), end(201), SEND]
]

/** What a command lets a client, a handler or an operator see. `saw` is a short name for it. */
export interface Observation {
  saw: string
  [detail: string]: unknown
}

export const NOTHING: Observation = { saw: 'nothing' }

/** Numbers values in the order that they first appear, so that the model can compare ids which it cannot derive. */
export function numbering (): (value: string) => number {
  const seen: string[] = []
  return value => seen.includes(value) ? seen.indexOf(value) : seen.push(value) - 1
}
