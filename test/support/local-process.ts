import { type ChildProcess, spawn } from 'node:child_process'
import { once } from 'node:events'
import { chownSync, mkdtempSync } from 'node:fs'
import type { Socket } from 'node:net'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import type { HaltOptions, ServerControl } from './server.js'

const NOBODY = 65534

/** PostgreSQL and PgBouncer refuse to run as root. */
export const unprivileged = process.getuid?.() === 0 ? { uid: NOBODY, gid: NOBODY } : undefined

export interface LocalProcessSpec {
  command: string
  /** Fills the server's folder and returns its arguments. */
  prepare (folder: string): Promise<string[]> | string[]
  /** Read from the server's own log: an open port could belong to somebody else. */
  ready: RegExp
  stopSignal: NodeJS.Signals
  killSignal: NodeJS.Signals
  user?: typeof unprivileged
}

// Its input closes however this process ends, even by SIGKILL. The last line it read is the running server's id.
const JANITOR = `
  while read -r line; do pid=$line; done
  if [ -n "$pid" ] && kill -s "$2" "$pid"; then
    for _ in 1 2 3 4 5 6 7 8 9 10; do kill -0 "$pid" || break; sleep 0.1; done
  fi
  rm -rf "$1"`

/** Runs a server in a folder of its own. Neither keeps this process alive, and neither outlives it. */
export async function startLocalProcess (spec: LocalProcessSpec): Promise<ServerControl> {
  const folder = mkdtempSync(join(tmpdir(), 'idempotency-test-'))
  if (spec.user) chownSync(folder, spec.user.uid, spec.user.gid)
  const janitor = spawn('sh', ['-c', JANITOR, 'janitor', folder, spec.killSignal.slice('SIG'.length)], { detached: true, stdio: ['pipe', 'ignore', 'ignore'] })
  janitor.unref()
  const args = await spec.prepare(folder)
  let running: ChildProcess | undefined

  async function resume (): Promise<void> {
    if (running) return
    const child = running = spawn(spec.command, args, { ...spec.user, cwd: folder, env: { ...process.env, LC_ALL: 'C' }, stdio: ['ignore', 'pipe', 'pipe'] })
    janitor.stdin.write(`${child.pid ?? ''}\n`)
    child.once('exit', () => {
      running = undefined
      janitor.stdin.write('\n')
    })
    await logged(child, spec.ready)
    for (const handle of [child, child.stdout as Socket, child.stderr as Socket]) handle.unref()
  }

  async function halt ({ kill = false }: HaltOptions = {}): Promise<void> {
    if (!running) return
    running.ref()
    running.kill(kill ? spec.killSignal : spec.stopSignal)
    await once(running, 'exit')
  }

  async function stop (): Promise<void> {
    await halt({ kill: true })
    if (janitor.stdin.writableEnded) return
    janitor.ref()
    janitor.stdin.end()
    await once(janitor, 'exit')
  }

  await resume()
  return { halt, resume, stop }
}

function logged (child: ChildProcess, line: RegExp): Promise<void> {
  return new Promise((resolve, reject) => {
    let log: string | undefined = ''
    const read = (chunk: Buffer): void => {
      if (log === undefined || !line.test(log += chunk.toString())) return
      log = undefined
      resolve()
    }
    child.stdout?.on('data', read)
    child.stderr?.on('data', read)
    child.once('error', reject)
    child.once('close', () => reject(new Error(`${child.spawnfile} ended before it was ready:\n${log}`)))
  })
}
