// `npm run chaos -- [--store postgres|redis] [--keys N] [--faults N] [--seed N] [--minutes N] [--encrypt] [--break NAME]`
import { mkdirSync, writeFileSync } from 'node:fs'
import { parseArgs } from 'node:util'
import { installMissing } from '../support/install.js'
import { runChaos } from './chaos.js'
import { check } from './checker.js'
import { type Figures, figuresOf, formatTable, summarize } from './report.js'
import { type Sabotage, SABOTAGES } from './sabotage.js'
import type { Store } from './settings.js'

const STORES: Store[] = ['postgres', 'redis']
const VIOLATIONS_KEPT = 200
const FAULTS_PER_PROGRESS_LINE = 20

function readOptions () {
  const text = (fallback?: string) => ({ type: 'string' as const, ...fallback && { default: fallback } })
  const { values } = parseArgs({
    options: {
      store: text(),
      break: text(),
      keys: text('60000'),
      faults: text('150'),
      seed: text('1'),
      minutes: text('20'),
      encrypt: { type: 'boolean' }
    }
  })
  const count = (name: string) => {
    if (!/^\d+$/.test(values[name])) throw new Error(`--${name} must be a whole number.`)
    return Number(values[name])
  }
  const choice = <T extends string>(name: string, choices: T[]) => {
    if (values[name] !== undefined && !choices.includes(values[name])) throw new Error(`--${name} must be ${choices.join(' or ')}.`)
    return values[name] as T | undefined
  }
  const store = choice('store', STORES)
  return {
    stores: store === undefined ? STORES : [store],
    sabotage: choice('break', [...Object.keys(SABOTAGES), 'durability'] as Sabotage[]),
    encrypt: values.encrypt,
    keys: count('keys'),
    faults: count('faults'),
    seed: count('seed'),
    limitMs: count('minutes') * 60_000
  }
}

async function main (): Promise<void> {
  const { stores, ...options } = readOptions()
  installMissing(['postgres', 'redis'])
  const figures: Record<string, Figures> = {}

  for (const store of stores) {
    const startedAtMs = performance.now()
    const seconds = () => Math.round((performance.now() - startedAtMs) / 1000)
    const history = await runChaos({
      ...options,
      store,
      onProgress (keys, faults) {
        if (faults % FAULTS_PER_PROGRESS_LINE === 0) console.log(`${store}: ${keys} keys and ${faults} faults after ${seconds()} s`)
      }
    })
    const result = check(history)
    const summary = summarize(history, result)
    console.log({ store, seed: options.seed, ...summary })
    figures[store] = figuresOf(summary, seconds())

    if (summary.keys < options.keys || summary.faults < options.faults) {
      console.log(`${store}: FAILED. The run reached --minutes before its keys and faults.`)
      process.exitCode = 1
    } else if (result.violations.length > 0) {
      const file = `build/chaos-${store}.json`
      mkdirSync('build', { recursive: true })
      writeFileSync(file, JSON.stringify({ violations: result.violations.slice(0, VIOLATIONS_KEPT), faults: history.faults }, null, 1))
      console.log(`${store}: FAILED with ${result.violations.length} violations. The evidence is in ${file}.`)
      process.exitCode = 1
    } else {
      console.log(`${store}: no violation`)
    }
  }
  console.log(`\n${formatTable(figures)}`)
}

// Exiting runs the handlers that end the service's processes.
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => process.exit(1))

main().catch((error: Error) => {
  console.error(error.message)
  process.exit(1)
})
