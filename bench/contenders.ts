import type { Settings } from './app/settings.js'

export interface Contender {
  readonly name: string
  readonly settings: Settings
  /** Runs the payments service in place of the benchmark's own app. */
  readonly service?: boolean
  /** Set if it runs a build given with `--against`: the name of the same contender in the build that is measured. */
  readonly versionOf?: string
  /** Every turn gets a new process. */
  readonly restarts?: boolean
}

const transactional = { store: 'postgres', transactional: true } as const

export const none: Contender = { name: 'none', settings: { protection: 'none' } }
/** It takes part only in replays. */
export const ceiling: Contender = { name: 'ceiling', settings: { protection: 'ceiling' } }
export const noneInserting: Contender = { name: 'none-insert', settings: { protection: 'none', ...transactional } }

export const pluginRedis: Contender = { name: 'plugin-redis', settings: { protection: 'plugin', store: 'redis' } }
export const pluginCluster: Contender = { name: 'plugin-cluster', settings: { protection: 'plugin', store: 'cluster' } }
export const pluginPostgres: Contender = { name: 'plugin-postgres', settings: { protection: 'plugin', store: 'postgres' } }
export const pluginTx: Contender = { name: 'plugin-tx', settings: { protection: 'plugin', ...transactional } }
export const pluginTxPipeline: Contender = { name: 'plugin-tx-pipeline', settings: { ...pluginTx.settings, pool: { pipeline: true } } }
export const pluginDefer: Contender = { name: 'plugin-defer', settings: { ...pluginTx.settings, write: 'defer' } }
export const pluginShare: Contender = { name: 'plugin-share', settings: { ...pluginTx.settings, write: 'share' } }
export const pluginRecord: Contender = { name: 'plugin-record', settings: { ...pluginTx.settings, write: 'record' } }
export const pluginStepRedis: Contender = { name: 'plugin-step-redis', settings: { ...pluginRedis.settings, step: true } }
export const pluginStepPostgres: Contender = { name: 'plugin-step-postgres', settings: { ...pluginPostgres.settings, step: true } }
// Only a new process empties this store.
export const pluginMemory: Contender = { name: 'plugin-memory', settings: { protection: 'plugin', store: 'memory' }, restarts: true }

export const nodeIdempotency: Contender = { name: 'node-idempotency', settings: { protection: 'node-idempotency', store: 'redis' } }
export const powertools: Contender = { name: 'powertools', settings: { protection: 'powertools', store: 'redis' } }
export const powertoolsCluster: Contender = { name: 'powertools-cluster', settings: { protection: 'powertools', store: 'cluster' } }
export const textbook: Contender = { name: 'textbook', settings: { protection: 'textbook', store: 'postgres' } }
export const textbookTx: Contender = { name: 'textbook-tx', settings: { protection: 'textbook', ...transactional } }

export const servicePostgres: Contender = { name: 'service-postgres', settings: pluginTx.settings, service: true }
export const serviceRedis: Contender = { name: 'service-redis', settings: { ...pluginTx.settings, store: 'redis' }, service: true }
export const serviceEmbedded: Contender = { name: 'service-embedded', settings: { protection: 'plugin' }, service: true }

export const protects = ({ settings }: Contender): boolean => !['none', 'ceiling'].includes(settings.protection)
export const isPeer = (contender: Contender): boolean => protects(contender) && contender.settings.protection !== 'plugin'

export function withSettings (contender: Contender, settings: Partial<Settings>): Contender {
  return { ...contender, settings: { ...contender.settings, ...settings } }
}
