import type { check } from './checker.js'
import type { History } from './history.js'

export function tally<T> (items: T[], nameOf: (item: T) => string): Record<string, number> {
  const counts: Record<string, number> = {}
  for (const name of items.map(nameOf).sort()) counts[name] = (counts[name] ?? 0) + 1
  return counts
}

export function summarize ({ operations, faults, effects }: History, { violations, allowances }: ReturnType<typeof check>) {
  const exchanges = operations.flatMap(operation => operation.exchanges)
  const injected = faults.filter(({ kind }) => kind !== 'stall')
  return {
    keys: operations.length,
    keysByRoute: tally(operations, ({ kind }) => kind),
    faults: injected.length,
    faultsByKind: tally(injected, ({ kind }) => kind),
    stallsSeen: faults.length - injected.length,
    requests: exchanges.length,
    answers: tally(exchanges, ({ status, text, replayed }) => status === 0 ? 'none' : status === 201 ? (replayed ? '201 replayed' : '201') : `${status} ${text}`),
    effects: tally(effects, ({ kind }) => kind),
    allowances,
    violations: tally(violations, ({ rule }) => rule)
  }
}
