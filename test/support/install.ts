import { spawnSync } from 'node:child_process'
import { findOnPath, findPostgres, findRedis } from './binaries.js'

interface PackageManager {
  command: string
  refresh?: string[]
  install: string[]
  packages: { postgres: string, redis: string }
  needsRoot: boolean
}

const managers: PackageManager[] = [
  { command: 'apt-get', refresh: ['update'], install: ['install', '-y', '--no-install-recommends'], packages: { postgres: 'postgresql', redis: 'redis-server' }, needsRoot: true },
  { command: 'dnf', install: ['install', '-y'], packages: { postgres: 'postgresql-server', redis: 'redis' }, needsRoot: true },
  { command: 'apk', install: ['add'], packages: { postgres: 'postgresql', redis: 'redis' }, needsRoot: true },
  { command: 'brew', install: ['install'], packages: { postgres: 'postgresql@17', redis: 'redis' }, needsRoot: false }
]

/** Installs PostgreSQL and Redis from the system's packages, if they are missing. */
export function installMissingServers (): void {
  const missing = ([['postgres', findPostgres], ['redis', findRedis]] as const).filter(([, find]) => !find()).map(([name]) => name)
  if (missing.length === 0) return

  const need = `The tests need ${missing.join(' and ')}, and no Docker engine answers.`
  const manager = managers.find(({ command }) => findOnPath(command))
  if (!manager) throw new Error(`${need} Start Docker, or put the servers' programs on the PATH.`)

  const prefix = manager.needsRoot && process.getuid?.() !== 0 ? ['sudo'] : []
  const install = [...manager.install, ...missing.map(name => manager.packages[name])]
  const steps = (manager.refresh ? [manager.refresh, install] : [install]).map(args => [...prefix, manager.command, ...args])
  const script = steps.map(step => step.join(' ')).join(' && ')
  console.log(`${need} Installing from the system's packages:\n  ${script}`)

  const { status } = spawnSync(script, { shell: true, stdio: 'inherit', env: { ...process.env, DEBIAN_FRONTEND: 'noninteractive' } })
  if (status !== 0) throw new Error('The installation failed. Have an administrator run the command above, or start Docker.')
}
