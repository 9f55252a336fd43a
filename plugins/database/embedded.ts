import { existsSync } from 'node:fs'
import { mkdir, open, rename, rm } from 'node:fs/promises'
import { resolve } from 'node:path'
import { PGlite } from '@electric-sql/pglite'
import { tryLock } from 'fs-native-extensions'
import type { PoolConfig } from 'pg'
import { EmbeddedSocket } from './embedded-socket.js'

export interface EmbeddedDatabase {
  poolConfig: PoolConfig
  close (): Promise<void>
}

/** Postgres inside this process, with its files under `dataDir`. */
export async function openEmbedded (dataDir: string): Promise<EmbeddedDatabase> {
  await mkdir(dataDir, { recursive: true, mode: 0o700 })

  // PGlite does not guard its files. The kernel drops this lock when the process ends, however it ends.
  const lock = await open(resolve(dataDir, 'lock'), 'a')
  try {
    if (!tryLock(lock.fd)) throw new Error('another process is using it. Stop that one, or set DATABASE_URL to run several')

    const cluster = resolve(dataDir, 'postgres')
    if (!existsSync(cluster)) await createCluster(cluster)
    const db = await PGlite.create(cluster)
    return {
      // One session, so one connection. The rest keeps PG* variables meant for a server from applying.
      poolConfig: { stream: () => new EmbeddedSocket(db), max: 1, idleTimeoutMillis: 0, user: 'postgres', database: 'postgres', ssl: false },
      close: () => db.close().finally(() => lock.close())
    }
  } catch (error) {
    await lock.close()
    throw error
  }
}

/** Built aside and then renamed, so that a kill during the first start leaves no half-made cluster. */
async function createCluster (path: string): Promise<void> {
  const draft = `${path}.new`
  await rm(draft, { recursive: true, force: true })
  await (await PGlite.create(draft)).close()
  await rename(draft, path)
}
