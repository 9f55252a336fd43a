import { spawnSync } from 'node:child_process'
import { findOnPath, findPgBouncer, findPostgres, findRedis } from './binaries.js'

type Program = keyof typeof finders

interface PackageManager {
  command: string
  refresh?: string[]
  install: string[]
  names: Partial<Record<Program, string>>
  needsRoot: boolean
}

const managers: PackageManager[] = [
  { command: 'apt-get', refresh: ['update'], install: ['install', '-y', '--no-install-recommends'], names: { postgres: 'postgresql', redis: 'redis-server' }, needsRoot: true },
  { command: 'dnf', install: ['install', '-y'], names: { postgres: 'postgresql-server' }, needsRoot: true },
  { command: 'apk', install: ['add'], names: { postgres: 'postgresql' }, needsRoot: true },
  { command: 'brew', install: ['install'], names: { postgres: 'postgresql@17' }, needsRoot: false }
]

const finders = { postgres: findPostgres, redis: findRedis, pgbouncer: findPgBouncer }

/** Installs those that are missing from the system's packages, and says so first. */
export function installMissing (programs: Program[]): void {
  const missing = programs.filter(program => !finders[program]())
  if (missing.length === 0) return

  const need = `The tests need ${missing.join(' and ')}.`
  const manager = managers.find(({ command }) => findOnPath(command))
  if (!manager) throw new Error(`${need} No known package manager is here: install that yourself and put it on the PATH.`)

  const prefix = manager.needsRoot && process.getuid?.() !== 0 ? ['sudo'] : []
  const install = [...manager.install, ...missing.map(program => manager.names[program] ?? program)]
  const script = (manager.refresh ? [manager.refresh, install] : [install]).map(args => [...prefix, manager.command, ...args].join(' ')).join(' && ')
  console.log(`${need} Installing from the system's packages:\n  ${script}`)

  const { status } = spawnSync(script, { shell: true, stdio: 'inherit', env: { ...process.env, DEBIAN_FRONTEND: 'noninteractive' } })
  if (status !== 0) throw new Error('The installation failed. Have an administrator run the command above.')
}
