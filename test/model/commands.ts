import fc from 'fast-check'

export type Policy = 'refuse' | 'rerun' | 'transactional'

export const INSTANCES = 3
export const CALLERS = ['north', 'south']

// Mostly one caller and one body, since the interesting histories are those of one request.
const caller = fc.constantFrom('north', 'north', 'north', 'north', 'south')
const amount = fc.constantFrom(10, 10, 10, 10, 20)
const instance = fc.nat(INSTANCES - 1)
/** Picks among the handlers that are running, counting round. */
const handler = fc.nat(5)

const command = <Kind extends string, Fields>(weight: number, kind: Kind, fields: { [Name in keyof Fields]: fc.Arbitrary<Fields[Name]> }) =>
  ({ weight, arbitrary: fc.record<Fields>(fields).map(values => ({ kind, ...values })) })

const anyCommand = fc.oneof(
  command(10, 'send', { caller, amount, instance }),
  command(9, 'step', { handler, name: fc.constantFrom('hold', 'capture', 'notify', 'book') }),
  command(3, 'answer', { handler, status: fc.constantFrom(201, 201, 402), thenExpire: fc.constantFrom(false, true, true) }),
  command(2, 'throw', { handler }),
  command(5, 'lapse', { caller }),
  command(2, 'expireUnfinished', { caller }),
  command(1, 'release', { caller, instance }),
  command(1, 'settle', { caller, instance })
)

export type Command = typeof anyCommand extends fc.Arbitrary<infer Value> ? Value : never

export const histories = fc.noBias(fc.array(anyCommand, { maxLength: 50, size: 'max' }))

/** What a command lets a client, a handler or an operator see. `saw` is a short name for it. */
export interface Observation {
  saw: string
  [detail: string]: unknown
}

export const NOTHING: Observation = { saw: 'nothing' }
