// `fastify.idempotency.run` beside Powertools' `makeIdempotent`, on one Redis and with no HTTP in the measured path.
import type { CallLoad, CallTurn } from '../app/calls.js'
import { API_KEY } from '../app/settings.js'
import { pluginRedis, powertools, withSettings } from '../contenders.js'
import type { Suite } from '../harness/bench.js'
import { CONNECTIONS } from '../harness/compare.js'
import { profile } from '../harness/profile.js'
import { printTurns, progress } from '../harness/report.js'
import { type Server, startServer } from '../harness/server.js'
import type { Turn } from '../harness/turn.js'

const SIZES = [['100 B', 100], ['10 KB', 10_000]] as const
const KEY_COUNT = 256
const WARM_UP_SECONDS = 2

export const run: Suite = async bench => {
  const { options } = bench
  const { rounds = 5, seconds = 0.4 } = options
  // The last release has no `run`, so other builds take no turns.
  const contenders = bench.select([pluginRedis, powertools].map(contender => withSettings(contender, { calls: true })))
    .filter(({ versionOf }) => versionOf === undefined)
  const servers: Server[] = []
  for (const contender of contenders) {
    const server = await startServer(bench, contender)
    await takeTurn(server, { bytes: 100, inFlight: CONNECTIONS, seconds: WARM_UP_SECONDS })
    servers.push(server)
  }

  for (const [size, bytes] of SIZES) {
    for (const inFlight of [options.connections ?? CONNECTIONS, 1]) {
      for (const [kind, keyCount] of [['first call', undefined], ['replay', KEY_COUNT]] as const) {
        const heading = `run, ${size} ${kind}, ${inFlight} in flight`
        if (!options.cases.test(heading) || servers.length === 0) continue
        const load = { bytes, inFlight, seconds, keyCount }
        // Each case takes other paths through the code, so it gets a warm-up of its own.
        for (const server of servers) await takeTurn(server, { ...load, inFlight: CONNECTIONS })

        const turns = new Map(contenders.map(contender => [contender, [] as Turn[]]))
        for (let round = 0; round < rounds; round++) {
          progress(`${heading}: round ${round + 1} of ${rounds}`)
          for (const server of round % 2 === 0 ? servers : servers.toReversed()) {
            turns.get(server.contender)!.push(await takeTurn(server, load))
          }
        }
        printTurns(heading, `Medians of ${rounds} × ${seconds} s.`, turns)
        for (const server of options.profile ? servers : []) {
          await profile(server, options.profile!, heading, () => takeTurn(server, load))
        }
      }
    }
  }
  await Promise.all(servers.map(server => server.stop()))
}

/** Every first call must have run once and left one record, and no replay may have run. */
async function takeTurn (server: Server, load: CallLoad): Promise<Turn> {
  const redis = server.stores.redis!
  await server.emptyStores()
  if (load.keyCount !== undefined) await post(server, '/calls/keys', load)

  const executionsBefore = await server.executions()
  const [serverBefore, storeBefore] = [server.cpuMicros(), await redis.cpuMicros()]
  const { calls, ...rates } = await post(server, '/calls', load) as CallTurn
  const serverMicros = (server.cpuMicros() - serverBefore) / calls
  const storeMicros = (await redis.cpuMicros() - storeBefore) / calls
  const executions = await server.executions() - executionsBefore

  const records = await redis.countRecords()
  if (executions !== (load.keyCount === undefined ? calls : 0) || records !== (load.keyCount ?? calls)) {
    throw new Error(`${server.contender.name}: ${calls} calls ran ${executions} times and left ${records} records`)
  }
  return { answered: calls, executions, ...rates, serverMicros, storeMicros }
}

async function post ({ origin, contender }: Server, path: string, load: CallLoad): Promise<unknown> {
  const headers = { 'content-type': 'application/json', authorization: `Bearer ${API_KEY}` }
  const response = await fetch(origin + path, { method: 'POST', headers, body: JSON.stringify(load) })
  if (!response.ok) throw new Error(`${contender.name}: ${await response.text()}`)
  return response.json()
}
