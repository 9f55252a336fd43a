import { randomBytes } from 'node:crypto'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import pg from 'pg'
import { startProvider } from '../integration/provider.js'
import { startFaultProxy } from '../support/fault-proxy.js'
import { freePort } from '../support/ports.js'
import { startPostgres, startRedis } from '../support/servers.js'
import { readEffects } from './effects.js'
import { Instance } from './instance.js'
import { LEDGER_TABLE } from './ledger.js'
import { startReplicatedRedis } from './replicated-redis.js'
import type { Sabotage } from './sabotage.js'
import { ACCOUNTS, INSTANCES, LEASE_MS, secretOf, type Store } from './settings.js'

interface StageOptions {
  store: Store
  encrypt?: boolean
  sabotage?: Sabotage
}

/** Private servers, a provider and the service's processes. Each adds its own end to `cleanups`. */
export async function setStage ({ store, encrypt, sabotage }: StageOptions, cleanups: Array<() => unknown>) {
  // Processes crash here and the machine does not, so a write is safe once the system has it, without an fsync.
  const settings = { fsync: 'off', full_page_writes: 'off', max_wal_size: '64MB', min_wal_size: '32MB' }
  const postgres = await startPostgres({ settings })
  cleanups.push(postgres.stop)
  const database = new pg.Pool({ connectionString: postgres.url })
  await database.query(LEDGER_TABLE).finally(() => database.end())
  const redis = store === 'redis' ? await startRedis({ args: ['--appendonly', 'yes', '--appendfsync', 'no'] }) : undefined
  cleanups.push(() => redis?.stop())
  const replicated = redis && await startReplicatedRedis(cleanups)
  const provider = await startProvider()
  cleanups.push(provider.close)

  const folder = mkdtempSync(join(tmpdir(), 'idempotency-chaos-'))
  cleanups.push(() => rmSync(folder, { recursive: true }))
  const ledgerFile = join(folder, 'ledger')
  writeFileSync(ledgerFile, '')

  const keys = [randomBytes(32), randomBytes(32)].map(key => key.toString('base64'))
  const instances: Instance[] = []
  cleanups.push(() => Promise.all(instances.map(instance => instance.close())))
  while (instances.length < INSTANCES) {
    const toPostgres = await startFaultProxy(postgres.url)
    const toRedis = redis && await startFaultProxy(redis.url)
    const toReplicated = await replicated?.startProxies()
    const links = [[toPostgres], ...redis ? [[toRedis], toReplicated.proxies] : []]
    instances.push(new Instance(await freePort(), links, {
      PATH: process.env.PATH,
      DATABASE_URL: toPostgres.url,
      REDIS_URL: toRedis?.url,
      SENTINEL_OPTIONS: JSON.stringify(toReplicated?.clientOptions),
      LOG_LEVEL: 'silent',
      API_KEYS: ACCOUNTS.map(account => `${account}:${secretOf(account)}`).join(),
      IDEMPOTENCY_STORE: store,
      IDEMPOTENCY_LEASE_MS: String(LEASE_MS),
      // The first instance encrypts under one key and the others under the other, so each must open both.
      IDEMPOTENCY_ENCRYPTION_KEYS: encrypt ? (instances.length === 0 ? keys : keys.toReversed()).join() : undefined,
      PROVIDER_URL: provider.url,
      LEDGER_FILE: ledgerFile,
      SABOTAGE: sabotage
    }))
  }
  await Promise.all(instances.map(instance => instance.start()))

  return { postgres, redis, replicated, instances, readEffects: () => readEffects(postgres.url, provider, ledgerFile) }
}
