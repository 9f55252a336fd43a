import { execFile } from 'node:child_process'
import { hash, randomUUID } from 'node:crypto'
import { existsSync, mkdirSync, statSync } from 'node:fs'
import { rename, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { findPostgres, required } from './binaries.js'
import { startLocalProcess, unprivileged } from './local-process.js'
import { freePort } from './ports.js'
import { type TestServer, testServer } from './server.js'

const run = promisify(execFile)

const INITDB_FLAGS = ['-U', 'postgres', '--auth=trust', '--encoding=UTF8', '--locale=C', '--no-sync']
const CACHE = join(__dirname, '../../build')

export interface PostgresOptions {
  /** Server settings, such as `{ max_connections: 300 }`. The rest keep PostgreSQL's defaults, so fsync is on. */
  settings?: Record<string, string | number>
  /** The folder of another build's `initdb` and `postgres`. */
  binaries?: string
}

export function settingFlags (settings: Record<string, string | number>): string[] {
  return Object.entries(settings).flatMap(([name, value]) => ['-c', `${name}=${value}`])
}

/** A private PostgreSQL. It is always a local process, so that it can be killed, restarted and replicated. */
export async function startPostgres ({ settings = {}, binaries }: PostgresOptions = {}): Promise<TestServer> {
  const port = await freePort()
  const url = `postgres://postgres@127.0.0.1:${port}/postgres`
  const flags = settingFlags(settings)

  const bin = required(binaries ?? findPostgres(), 'PostgreSQL')
  return testServer(url, await startLocalProcess({
    command: join(bin, 'postgres'),
    async prepare (folder) {
      await (binaries ? initdb(bin, folder) : initdbFromCache(bin, folder))
      return ['-D', folder, '-h', '127.0.0.1', '-p', String(port), '-k', '', '-c', 'logging_collector=off', ...flags]
    },
    ready: /ready to accept connections/,
    stopSignal: 'SIGINT',
    // Ends every backend at once with no checkpoint, so the next start is a crash recovery. SIGKILL would orphan them.
    killSignal: 'SIGQUIT',
    user: unprivileged
  }))
}

async function initdb (bin: string, folder: string): Promise<void> {
  await run(join(bin, 'initdb'), ['-D', folder, ...INITDB_FLAGS], { ...unprivileged, cwd: folder })
}

/** Copying a new data directory takes a tenth of initdb's time, so the first one is kept in build/. */
async function initdbFromCache (bin: string, folder: string): Promise<void> {
  const build = [bin, statSync(join(bin, 'postgres')).mtimeMs, process.getuid?.(), INITDB_FLAGS]
  const cached = join(CACHE, `initdb-${hash('sha256', JSON.stringify(build)).slice(0, 16)}`)
  if (existsSync(cached)) {
    await run('cp', ['-Rp', `${cached}/.`, folder])
    return
  }

  await initdb(bin, folder)
  // Other processes must see the copy whole or not at all. One of them may also store its own first.
  const partial = `${cached}-${randomUUID()}`
  mkdirSync(CACHE, { recursive: true })
  await run('cp', ['-Rp', folder, partial])
  await rename(partial, cached).catch(() => rm(partial, { recursive: true }))
}
