import { mkdirSync, readFileSync } from 'node:fs'
import type { Profiler } from 'node:inspector'
import { join } from 'node:path'
import { figure, printTable } from './report.js'
import type { Server } from './server.js'

const HOTTEST = 25

/** Writes a CPU profile of the server during `work`, and prints the functions that took the most time themselves. */
export async function profile<T> (server: Server, folder: string, heading: string, work: () => Promise<T>): Promise<T> {
  const title = `${server.contender.name}: ${heading}`
  const file = join(folder, `${title.toLowerCase().replace(/\W+/g, '-')}.cpuprofile`)
  mkdirSync(folder, { recursive: true })
  await server.ask('startProfile')
  const result = await work()
  await server.ask('stopProfile', file)

  const { nodes, samples = [] }: Profiler.Profile = JSON.parse(readFileSync(file, 'utf8'))
  const hits = new Map<string, number>()
  for (const { callFrame: { functionName, url, lineNumber }, hitCount = 0 } of nodes) {
    const place = `${functionName || '(anonymous)'}${url && ` ${url.split('/').slice(-3).join('/')}:${lineNumber + 1}`}`
    hits.set(place, (hits.get(place) ?? 0) + hitCount)
  }
  printTable(`Profile of ${title}`, file, [...hits].sort((a, b) => b[1] - a[1]).slice(0, HOTTEST)
    .map(([place, count]) => ({ function: place, 'own time, %': figure(100 * count / samples.length, 1) })))
  return result
}
