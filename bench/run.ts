import { existsSync, readFileSync } from 'node:fs'
import { availableParallelism, cpus, machine, totalmem, type } from 'node:os'
import { join } from 'node:path'
import { Bench, type Suite } from './harness/bench.js'
import { nodeModules } from './harness/compile-app.js'
import { figure, progress, tablesPrinted } from './harness/report.js'
import { wrkVersion } from './harness/wrk.js'
import { flagsHelp, parseOptions } from './options.js'
import { encryption } from './suites/encryption.js'
import { heap } from './suites/heap.js'
import { overhead } from './suites/overhead.js'
import { payloads } from './suites/payloads.js'
import { redisBytes } from './suites/redis-bytes.js'
import { replicas } from './suites/replicas.js'
import { roundTrips } from './suites/round-trips.js'
import { run } from './suites/run.js'
import { scale } from './suites/scale.js'
import { listings, refunds } from './suites/service.js'
import { startup } from './suites/startup.js'
import { summary } from './suites/summary.js'
import { latency, steps, throughput } from './suites/throughput.js'
import { waiters } from './suites/waiters.js'

const suites = new Map<string, [run: Suite, about: string]>([
  ['summary', [summary, 'the main ratios in one table, in about five minutes']],
  ['redis', [throughput('Redis'), 'first requests and replays against node-idempotency and Powertools']],
  ['postgres', [throughput('Postgres'), 'the same against the textbook recipe']],
  ['transactional', [throughput('Transactional payment'), 'the same with the payment in the transaction: deferred, shared or queried']],
  ['latency', [latency, 'those three with one connection']],
  ['memory', [throughput('Memory store'), 'the memory store']],
  ['cluster', [throughput('Redis Cluster'), 'a three-node Redis Cluster']],
  ['replicas', [replicas, 'what waiting for Redis replicas costs, with none, one and two']],
  ['service', [throughput('Payments service'), 'payments through the service, on both stores and embedded']],
  ['refunds', [refunds, "the service's refunds, of one payment and of many"]],
  ['listings', [listings, "the service's lists, short and long, first page and deep"]],
  ['steps', [steps, "a step on each store, and a step recorded in the app's own transaction"]],
  ['run', [run, "fastify.idempotency.run against Powertools' makeIdempotent, on Redis"]],
  ['overhead', [overhead, 'an unprotected route in an app with and without the plugin']],
  ['payloads', [payloads, 'wide, deep, form and binary bodies, and answers, from 100 B to 1 MB']],
  ['encryption', [encryption, 'what encryptionKeys costs, with small and large answers']],
  ['round-trips', [roundTrips, 'calls to the store for one request']],
  ['redis-bytes', [redisBytes, "Redis's memory for one key"]],
  ['waiters', [waiters, 'how soon a duplicate wakes, on the same and on another instance']],
  ['startup', [startup, 'the time until a process listens']],
  ['scale', [scale, 'a large Postgres table with a backlog to reap, against an empty one']],
  ['heap', [heap, 'memory over a long run under a heap cap']]
])

const help = `Usage: npm run bench -- [suite ... | all] [flags]

Suites (the first by default):
${[...suites].map(([name, [, about]]) => `  ${name.padEnd(20)}${about}`).join('\n')}

${flagsHelp}`

const PACKAGES = ['fastify', 'ioredis', 'pg', '@node-idempotency/core', '@aws-lambda-powertools/idempotency', '@redis/client']

function versionOf (name: string): string {
  const manifest = [join(__dirname, 'node_modules'), nodeModules].map(folder => join(folder, name, 'package.json')).find(existsSync)
  return manifest ? JSON.parse(readFileSync(manifest, 'utf8')).version : 'not installed'
}

async function main (): Promise<void> {
  const options = parseOptions(process.argv.slice(2))
  if (options.help) return console.log(help)
  const chosen = options.suites.flatMap(name => name === 'all' ? [...suites.keys()] : name).map(name => {
    if (!suites.has(name)) throw new Error(`There is no suite "${name}".\n\n${help}`)
    return suites.get(name)![0]
  })
  const wrk = wrkVersion()

  const bench = new Bench(options)
  for (const suite of chosen) await suite(bench)
  await bench.close()
  if (tablesPrinted === 0) throw new Error('Nothing in these suites matches --contenders and --cases')

  const packages = PACKAGES.map(name => `${name} ${versionOf(name)}`)
  console.log(`${cpus()[0]?.model}, ${availableParallelism()} cores shared by load, server and store, ${figure(totalmem() / 2 ** 30)} GiB, ${type()} ${machine()}.`)
  console.log(`${[`Node ${process.versions.node}`, ...bench.stores.map(store => store.description), wrk, ...packages].join(', ')}.`)
}

// Exiting, rather than dying of the signal, removes the scratch folder.
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => process.exit(1))

main().catch(error => {
  progress('')
  console.error(error.message)
  process.exit(1)
})
