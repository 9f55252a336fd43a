// One stretch of load on one server, checked and measured.
import { setTimeout as sleep } from 'node:timers/promises'
import type { Bench } from './bench.js'
import type { Server } from './server.js'
import { wrk, type Load } from './wrk.js'

export interface Turn {
  readonly answered: number
  readonly executions: number
  readonly perSecond: number
  readonly p50Ms: number
  readonly p99Ms: number
  /** CPU time for one request. */
  readonly serverMicros: number
  readonly storeMicros: number
}

const SETTLE_MS = 50

export async function takeTurn (bench: Bench, server: Server, load: Load): Promise<Turn> {
  const stores = Object.values(server.stores)
  const readCpu = async () => ({
    server: server.cpuMicros(),
    store: stores.length === 0 ? NaN : (await Promise.all(stores.map(store => store.cpuMicros()))).reduce((sum, micros) => sum + micros)
  })

  const executionsBefore = await server.executions()
  const before = await readCpu()
  const { sent, answered, succeeded, socketErrors, refusal, micros, p50, p99 } = await wrk(server.origin, load, bench.scratch)
  const after = await readCpu()
  const executions = await settled(server) - executionsBefore

  const { name } = server.contender
  if (succeeded !== answered) throw new Error(`${name}: ${answered - succeeded} of ${answered} answers were not a success, such as: ${refusal}`)
  if (answered === 0 || socketErrors > 0) throw new Error(`${name}: ${answered} answers, and ${socketErrors} socket errors or timeouts`)
  // wrk hangs up on its last requests, which may or may not have run.
  const writesNothing = load.keys !== undefined || load.workload.method === 'GET'
  if (writesNothing ? executions !== 0 : executions < answered || executions > sent) {
    throw new Error(`${name}: the handler ran ${executions} times for ${answered} answers to ${sent} ${writesNothing ? 'replays or reads' : 'first requests'}`)
  }

  return {
    answered,
    executions,
    perSecond: answered / micros * 1e6,
    p50Ms: p50 / 1000,
    p99Ms: p99 / 1000,
    serverMicros: (after.server - before.server) / answered,
    storeMicros: (after.store - before.store) / answered
  }
}

/** The count of executions, once the requests still in flight have stopped changing it. */
async function settled (server: Server): Promise<number> {
  const count = await server.executions()
  await sleep(SETTLE_MS)
  const isWriting = await server.stores.postgres?.isWriting()
  return !isWriting && await server.executions() === count ? count : settled(server)
}
