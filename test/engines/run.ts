// `npm run test:engines [files]`: gets the other engines, then runs the tests that need them.
import { spawnSync } from 'node:child_process'
import { chmodSync, mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { installMissing } from '../support/install.js'

function fromCondaForge (): string {
  // Outside the checkout, where the unprivileged user that runs PostgreSQL for root can read it.
  const folder = mkdtempSync(join(tmpdir(), 'idempotency-engines-'))
  chmodSync(folder, 0o755)
  process.on('exit', () => rmSync(folder, { recursive: true, force: true }))
  const prefix = join(folder, 'env')
  console.log('Getting Valkey and the newest PostgreSQL from conda-forge')
  const create = ['create', '--quiet', '--yes', '--prefix', prefix, '--override-channels', '--channel', 'conda-forge', 'valkey-server', 'postgresql']
  if (spawnSync('micromamba', create, { stdio: 'inherit' }).status !== 0) {
    throw new Error('micromamba is missing or failed. Install it, or set TEST_ENGINES to a folder that holds valkey-server, initdb and postgres.')
  }
  return join(prefix, 'bin')
}

// Nodes that find each other by address cannot live in containers of their own.
process.env.TEST_SERVERS = 'local'
installMissing(['postgres', 'redis', 'pgbouncer'])
process.env.TEST_ENGINES ??= fromCondaForge()

const files = process.argv.length > 2 ? process.argv.slice(2) : ['test/engines']
process.exitCode = spawnSync('npx', ['--no', '--', 'tap', ...files], { stdio: 'inherit' }).status ?? 1
