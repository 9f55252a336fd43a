import type { check } from './checker.js'
import type { Exchange, History } from './history.js'

export function tally<T> (items: T[], nameOf: (item: T) => string): Record<string, number> {
  const counts: Record<string, number> = {}
  for (const name of items.map(nameOf).sort()) counts[name] = (counts[name] ?? 0) + 1
  return counts
}

const add = (sum: number, count: number) => sum + count

function nameOfAnswer ({ status, text, replayed }: Exchange): string {
  if (status === 0) return 'none'
  return status === 201 ? (replayed ? '201 replayed' : '201') : `${status} ${text}`
}

export function summarize (history: History, { violations, allowances }: ReturnType<typeof check>) {
  const { operations, faults, effects, reconciled } = history
  const orders = history.effectsBeforeAskingAgain.filter(({ step }) => step === 'order')
  const exchanges = operations.flatMap(operation => operation.exchanges)
  const injected = faults.filter(({ kind }) => kind !== 'stall')
  const rowsByCommit = tally(effects.filter(({ kind }) => kind === 'defer'), ({ transaction }) => transaction)
  return {
    keys: operations.length,
    keysByRoute: tally(operations, ({ kind }) => kind),
    faults: injected.length,
    faultsByKind: tally(injected, ({ kind }) => kind),
    stallsSeen: faults.length - injected.length,
    requests: exchanges.length,
    answers: tally(exchanges, nameOfAnswer),
    badStatements: exchanges.filter(({ ending, text }) => ending === 'bad statement' && text === 'idempotency_commit_failed').length,
    sharedRows: Object.values(rowsByCommit).filter(rows => rows > 1).reduce(add, 0),
    effects: tally(effects, ({ kind }) => kind),
    neverRetried: operations.filter(({ neverRetries }) => neverRetries).length,
    resumedOrders: tally(orders.filter(({ isResumed }) => isResumed), ({ kind }) => kind),
    allowances,
    operator: { settled: reconciled.settled, released: reconciled.released },
    violations: tally(violations, ({ rule }) => rule)
  }
}

/** One store's column of the table in docs/chaos.md, by the rows' names. */
export type Figures = Record<string, string>

export function figuresOf (summary: ReturnType<typeof summarize>, seconds: number): Figures {
  const { faultsByKind: faults, keysByRoute: keys, effects, resumedOrders, allowances, operator } = summary
  const list = (...counts: Array<number | undefined>) => counts.map(count => (count ?? 0).toLocaleString('en-US')).join('; ')
  return {
    Keys: list(summary.keys),
    Requests: list(summary.requests),
    Faults: list(summary.faults),
    'Kills; freezes': list(faults.kill, faults.freeze),
    'Connections reset; refused; hung': list(faults.reset, faults.refuse, faults.hang),
    'Crashes of Postgres; the single Redis; the primary':
      list(faults['restart postgres'], faults['restart redis'], faults['restart primary']),
    'Planned failovers; lagging failovers; wipes': list(faults['planned failover'], faults['lagging failover'], faults.wipe),
    'Payments; refunds; charges': list(effects.payment, effects.refund, effects.steps),
    'Keys on the plain; failing route': list(keys.plain, keys.failing),
    'Keys on the `record`; `defer` route': list(keys.record, keys.defer),
    'Keys on the order; transactional order route': list(keys.order, keys.txOrder),
    'Of those, keys whose client never retried': list(summary.neverRetried),
    'Orders that `resume` wrote on each of the two': list(resumedOrders.order, resumedOrders.txOrder),
    'Deferred rows that shared a commit; bad statements': list(summary.sharedRows, summary.badStatements),
    '**Violations**': `**${list(Object.values(summary.violations).reduce(add, 0))}**`,
    'Keys left unknown by a failure; by a kill': list(allowances.unknownAfterFailure, allowances.unknownAfterKill),
    'Keys that the operator settled; released': list(operator.settled, operator.released),
    'Keys charged for a changed body after a wipe': list(allowances.repeatedAfterWipe),
    'Keys taken by a changed body after a wipe': list(allowances.displacedAfterWipe),
    Time: `${seconds} s`
  }
}

/** A Markdown table with a column for each store. */
export function formatTable (columns: Record<string, Figures>): string {
  const figures = Object.values(columns)
  const rows = [
    ['', ...Object.keys(columns)],
    ['---', ...figures.map(() => '---:')],
    ...Object.keys(figures[0]).map(name => [name, ...figures.map(column => column[name])])
  ]
  return rows.map(cells => `| ${cells.join(' | ')} |`).join('\n')
}
