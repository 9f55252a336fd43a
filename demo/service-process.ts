import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { createInterface } from 'node:readline'

export interface ServiceProcess {
  /** The service's URL once it listens. Rejects, with what it wrote to stderr, if it exits first. */
  listening: Promise<string>
  /** Resolves with the exit code, or null when the signal itself ended it. */
  stop (signal: NodeJS.Signals): Promise<number | null>
  /** The log so far, a line each. */
  log: string[]
}

/** Runs `file` on a free port. It sees only `env`, so a DATABASE_URL in the shell cannot reach it. */
export function spawnService (env: NodeJS.ProcessEnv, file = 'server.ts'): ServiceProcess {
  const child = spawn(process.execPath, ['--import', 'tsx', file], { cwd: join(__dirname, '..'), env: { PORT: '0', ...env } })
  const exited = once(child, 'close').then(([code]) => code as number | null)
  const log: string[] = []
  let stderr = ''
  child.stderr.on('data', chunk => { stderr += chunk })

  const listening = new Promise<string>((resolve, reject) => {
    createInterface(child.stdout).on('line', line => {
      log.push(line)
      const url = /listening at (http:[^"]+)/.exec(line)?.[1]
      if (url !== undefined) resolve(url)
    })
    exited.then(code => reject(new Error(`The service exited with code ${code}: ${stderr}`)), reject)
  })

  return {
    listening,
    log,
    stop (signal) {
      child.kill(signal)
      return exited
    }
  }
}
