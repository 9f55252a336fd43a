import { open } from 'node:fs/promises'
import { resolve } from 'node:path'
import { tryLock } from 'fs-native-extensions'
import type { PoolConfig } from 'pg'
import { EmbeddedSocket } from './embedded-socket.js'
import { EmbeddedThread } from './embedded-thread.js'
import { createDirectory } from './fsync.js'

export interface EmbeddedDatabase {
  poolConfig: PoolConfig
  close (): Promise<void>
}

/** Starts Postgres inside this process, with its files under `dataDir`. */
export async function openEmbedded (dataDir: string): Promise<EmbeddedDatabase> {
  createDirectory(resolve(dataDir))

  // PGlite does not lock its files, so we do. The kernel drops this lock when the process ends, even in a crash.
  const lock = await open(resolve(dataDir, 'lock'), 'a')
  try {
    if (!tryLock(lock.fd)) throw new Error('another process is using it. Stop that one, or set DATABASE_URL to run several')

    const cluster = resolve(dataDir, 'postgres')
    let thread = new EmbeddedThread(cluster)
    await thread.opened

    // After a crash, the pool's next connection starts the database again.
    const stream = (): EmbeddedSocket => {
      if (!thread.running) thread = new EmbeddedThread(cluster)
      return new EmbeddedSocket(thread)
    }
    return {
      // PGlite has one session, so the pool has one connection. The rest overrides PG* variables meant for a server.
      poolConfig: { stream, max: 1, idleTimeoutMillis: 0, user: 'postgres', database: 'postgres', ssl: false },
      close: () => thread.close().finally(() => lock.close())
    }
  } catch (error) {
    await lock.close()
    throw error
  }
}
