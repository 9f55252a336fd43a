// The ratios that the project holds itself to, from one run.
import * as contenders from '../contenders.js'
import type { Contender } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { compare } from '../harness/compare.js'
import { fastestPeer, figure, median, medianOf, pairedRatios, printTable, type Turns } from '../harness/report.js'
import type { Turn } from '../harness/turn.js'

const { none, ceiling, pluginRedis, pluginPostgres, pluginShare, pluginDefer, pluginTxPipeline, servicePostgres, textbookTx } = contenders

// Many short turns pair better than a few long ones.
const pace = { rounds: 7 }
const first = (title: string) => ({ ...pace, title, kind: 'first' as const })
const replay = (title: string) => ({ ...pace, title, kind: 'replay' as const })

const PAYMENT = first('Transactional payment, first request')
const PAYMENT_REPLAY = replay('Transactional payment, replay')
const POSTGRES = [first('Postgres, first request'), replay('Postgres, replay')] as const
const REDIS = [first('Redis, first request'), replay('Redis, replay')] as const
const SERVICE = first("The service's POST /payments on Postgres")

const ROWS: Array<[label: string, title: string, contender: Contender]> = [
  ['First payment, `defer` with `shareCommits`', PAYMENT.title, pluginShare],
  ['First payment, `defer` alone', PAYMENT.title, pluginDefer],
  ['First payment, `tx.query`, pipelined', PAYMENT.title, pluginTxPipeline],
  ['Transactional replay', PAYMENT_REPLAY.title, pluginTxPipeline],
  ...POSTGRES.map(({ title }): typeof ROWS[number] => [title, title, pluginPostgres]),
  ...REDIS.map(({ title }): typeof ROWS[number] => [title, title, pluginRedis]),
  [SERVICE.title, SERVICE.title, servicePostgres]
]

export const summary: Suite = async bench => {
  const results = new Map([
    ...await compare(bench, [pluginShare, pluginDefer, pluginTxPipeline, textbookTx], [PAYMENT]),
    ...await compare(bench, [ceiling, pluginTxPipeline, textbookTx], [PAYMENT_REPLAY]),
    ...await compare(bench, [ceiling, pluginPostgres, contenders.textbook], POSTGRES),
    ...await compare(bench, [none, ceiling, pluginRedis, contenders.nodeIdempotency, contenders.powertools], REDIS),
    ...await compare(bench, [servicePostgres], [SERVICE])
  ])
  printTable(
    'Summary',
    'Each ratio is the median of the rounds\' ratios, and its range is the lowest and highest of those.',
    ROWS.flatMap(([label, title, { name }]) => ratiosOf(label, name, results.get(title) ?? new Map()))
  )
  printAddedCpu(REDIS.map(({ title }) => results.get(title) ?? new Map()))
}

function turnsOf (turns: Turns, name: string): readonly Turn[] | undefined {
  return [...turns].find(([contender]) => contender.name === name)?.[1]
}

/** A row against the fastest peer, one against the ceiling, and one against each other build. */
function ratiosOf (label: string, name: string, turns: Turns): Array<Record<string, string>> {
  const own = turnsOf(turns, name)
  if (own === undefined) return []
  const peer = fastestPeer(turns)
  const others = [...turns.keys()].filter(contender => contender === ceiling || contender.versionOf === name)
  const rivals = [...peer ? [peer] : [], ...others]
  const rate = { case: label, 'requests/s': figure(medianOf(own, 'perSecond')) }
  if (rivals.length === 0) return [{ ...rate, against: '–', ratio: '–', range: '–' }]
  return rivals.map(rival => {
    const ratios = pairedRatios(own, turns.get(rival)!)
    const range = `${figure(Math.min(...ratios), 2)}–${figure(Math.max(...ratios), 2)}`
    return { ...rate, against: rival.name, ratio: figure(median(ratios), 2), range }
  })
}

/** Fastify's own cost caps any ratio on Redis, so this shows what each contender adds to it. */
function printAddedCpu ([firsts, replays]: Turns[]): void {
  const baseMicros = (turns: Turns, base: Contender): number =>
    turns.has(base) ? medianOf(turns.get(base)!, 'serverMicros') : NaN
  const added = (turns: Turns, name: string, base: Contender): string => {
    const micros = turnsOf(turns, name)?.map(turn => turn.serverMicros + turn.storeMicros) ?? [NaN]
    return figure(median(micros) - baseMicros(turns, base), 1)
  }
  printTable(
    'CPU time added to a request on Redis',
    `In Node and Redis together, beyond the ${figure(baseMicros(firsts!, none), 1)} µs of an unprotected request, ` +
      `or for a replay the ${figure(baseMicros(replays!, ceiling), 1)} µs of the ceiling.`,
    [...firsts!.keys()].filter(contenders.protects).map(contender => ({
      contender: contender.name,
      'first request, µs': added(firsts!, contender.name, none),
      'replay, µs': added(replays!, contender.name, ceiling)
    }))
  )
}
