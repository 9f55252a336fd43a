// Contenders take turns under the same load, and their medians make a table.
import { protects, type Contender } from '../contenders.js'
import type { Bench } from './bench.js'
import { checkReplay, payment, useKeys, type Workload } from './client.js'
import { profile } from './profile.js'
import { printTurns, progress, type Turns } from './report.js'
import { startServer, type Server } from './server.js'
import { takeTurn, type Turn } from './turn.js'
import type { Load } from './wrk.js'

export interface Case {
  readonly title: string
  readonly kind: 'first' | 'replay' | 'unprotected'
  /** A function first adds the rows that its workload needs, before each turn. */
  readonly workload?: Workload | ((server: Server) => Promise<Workload>)
  readonly connections?: number
  /** Measured with one connection. */
  readonly lone?: boolean
  /** How many keys a replay cycles through. */
  readonly keyCount?: number
  readonly rounds?: number
}

export const CONNECTIONS = 64
const WARM_UP_REQUESTS = 20_000
const MAX_WARM_UP_SECONDS = 5

/** Prints a table for each case, and returns the turns by the case's title. */
export async function compare (bench: Bench, contenders: readonly Contender[], cases: readonly Case[]): Promise<Map<string, Turns>> {
  const { options } = bench
  const selected = bench.select(contenders)
  const running = new Map<Contender, Server>()
  const results = new Map<string, Turns>()

  for (const { title, kind, workload: given = payment, keyCount = 1000, ...rest } of cases.filter(({ title }) => options.cases.test(title))) {
    const fullLoad = rest.connections ?? CONNECTIONS
    const rounds = options.rounds ?? rest.rounds ?? 3
    const seconds = options.seconds ?? 1
    const connections = options.connections ?? (rest.lone ? 1 : fullLoad)
    const heading = `${title}, ${connections} connection${connections > 1 ? 's' : ''}`
    const entrants = selected.filter(contender => contender.settings.protection !== (kind === 'replay' ? 'none' : 'ceiling'))
    if (entrants.length === 0) continue

    async function play (contender: Contender, warmUp: boolean, run: (server: Server, load: Load) => Promise<Turn>): Promise<Turn> {
      const isNew = !running.has(contender)
      const server = running.get(contender) ?? await startServer(bench, contender)
      running.set(contender, server)
      const guarded = protects(contender) && kind !== 'unprotected'

      const reset = async (): Promise<Workload> => {
        await server.emptyStores()
        return typeof given === 'function' ? given(server) : given
      }
      let workload = await reset()
      const keys = kind === 'replay' ? await useKeys(server, workload, Math.max(keyCount, 2 * connections), Math.max(connections, 8)) : undefined
      if (warmUp || isNew) {
        if (guarded) await checkReplay(server, workload)
        if (isNew) await warm(bench, server, { workload, keys, connections: fullLoad })
        // Each case has code of its own to optimize, such as that for a call which travels alone.
        if (!isNew || connections !== fullLoad) await takeTurn(bench, server, { workload, keys, connections, seconds: 1 })
        if (!keys) workload = await reset()
      }
      const rowsBefore = await server.stores.postgres?.countPayments() ?? 0
      const turn = await run(server, { workload, connections, seconds, keys })
      if (kind === 'first') await checkStored(server, turn, rowsBefore)

      if (contender.restarts) {
        running.delete(contender)
        await server.stop()
      }
      return turn
    }

    const turns = new Map(entrants.map(contender => [contender, [] as Turn[]]))
    for (let round = 0; round < rounds; round++) {
      // The order rotates, so that nobody always goes first.
      for (const [place] of entrants.entries()) {
        const contender = entrants[(place + round) % entrants.length]!
        progress(`${heading}: round ${round + 1} of ${rounds}, ${contender.name}`)
        turns.get(contender)!.push(await play(contender, round === 0, (server, load) => takeTurn(bench, server, load)))
      }
    }
    printTurns(heading, `Medians of ${rounds} × ${seconds} s.`, turns)
    results.set(title, turns)

    for (const contender of options.profile ? entrants : []) {
      await play(contender, false, (server, load) => profile(server, options.profile!, heading, () => takeTurn(bench, server, load)))
    }
  }
  await Promise.all([...running.values()].map(server => server.stop()))
  return results
}

/** V8 optimizes code after a number of calls, so a slow contender needs longer, and every contender needs full load. */
export async function warm (bench: Bench, server: Server, load: Omit<Load, 'seconds'>): Promise<void> {
  let answered = 0
  for (let second = 0; second < MAX_WARM_UP_SECONDS && answered < WARM_UP_REQUESTS; second++) {
    answered += (await takeTurn(bench, server, { ...load, seconds: 1 })).answered
  }
}

/** Every answer has left its record and its payment, and nothing else has. */
async function checkStored (server: Server, { answered, executions }: Turn, rowsBefore: number): Promise<void> {
  const { contender, stores: { redis, postgres } } = server
  const counts = {
    records: protects(contender) ? await (redis ?? postgres)?.countRecords() : undefined,
    payments: contender.settings.transactional ? await postgres!.countPayments() - rowsBefore : undefined
  }
  for (const [what, count] of Object.entries(counts)) {
    if (count !== undefined && (count < answered || count > executions)) {
      throw new Error(`${contender.name}: the store holds ${count} ${what} after ${answered} answers and ${executions} executions`)
    }
  }
}
