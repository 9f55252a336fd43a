// tap runs this once, before the test files: it installs missing servers, builds dist/ and starts the shared PostgreSQL.
import { spawn, spawnSync } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { installMissing } from './install.js'

// tap adds its coverage hooks to NODE_OPTIONS for every child process, and they make the compiler several times slower.
const PLAIN_NODE = ['-u', 'NODE_OPTIONS', process.execPath]

async function main (): Promise<void> {
  // Tests that kill, restart or replicate a server use local programs, with Docker too.
  installMissing(['postgres', 'redis'])

  const server = spawn('env', [...PLAIN_NODE, '--import', 'tsx', join(__dirname, 'shared-postgres.ts'), String(process.ppid)], {
    detached: true, stdio: ['ignore', 'ignore', 'ignore', 'ipc']
  })
  const build = spawnSync('env', [...PLAIN_NODE, require.resolve('typescript/bin/tsc')], { stdio: 'inherit' })
  if (build.status !== 0) throw new Error('The build failed.')

  const [{ error }] = await Promise.race([once(server, 'message'), once(server, 'exit').then(() => [{ error: 'Its process ended.' }])])
  if (error) throw new Error(`The tests' PostgreSQL did not start. ${error}`)
}

main().then(() => process.exit(0), (error: Error) => {
  console.error(error.message)
  process.exit(1)
})
