// Keeps the PostgreSQL that a run's test files share, until the tap process whose id is the argument has ended.
import { mkdirSync, rmSync, writeFileSync } from 'node:fs'
import { dirname } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { detectDocker } from './containers.js'
import { forgetDatabases, runSettingsPath } from './environment.js'
import { startSharedPostgres } from './servers.js'

function isRunning (pid: number): boolean {
  try {
    return process.kill(pid, 0)
  } catch {
    return false
  }
}

async function main (tapPid: number): Promise<void> {
  forgetDatabases()
  await detectDocker()
  const postgres = await startSharedPostgres()
  const path = runSettingsPath(tapPid)
  mkdirSync(dirname(path), { recursive: true })
  writeFileSync(path, JSON.stringify({ TEST_SERVERS: process.env.TEST_SERVERS, TEST_RUN_POSTGRES_URL: postgres.url }))
  // If the build has failed, nobody is listening any more.
  process.send!({}, () => {})

  while (isRunning(tapPid)) await sleep(200)
  rmSync(path, { force: true })
  await postgres.stop()
}

main(Number(process.argv[2])).catch((error: Error) => process.send!({ error: error.message }, () => process.exit(1)))
