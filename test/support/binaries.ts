import { existsSync, readdirSync, realpathSync } from 'node:fs'
import { delimiter, dirname, join } from 'node:path'

export function findOnPath (name: string, otherFolders: string[] = []): string | undefined {
  return [...(process.env.PATH ?? '').split(delimiter), ...otherFolders].map(folder => join(folder, name)).find(existsSync)
}

/** Some systems package Valkey in Redis's place. */
export function findRedis (): string | undefined {
  return findOnPath('redis-server') ?? findOnPath('valkey-server')
}

/** The folder that holds `initdb` and `postgres`. Debian and Homebrew keep it off the PATH. */
export function findPostgres (): string | undefined {
  const versioned = ['/usr/lib/postgresql', '/opt/homebrew/opt', '/usr/local/opt'].filter(existsSync).flatMap(parent =>
    readdirSync(parent).filter(name => /^(postgresql@)?\d+$/.test(name)).sort().reverse().map(name => join(parent, name, 'bin')))
  const initdb = findOnPath('initdb', versioned)
  return initdb && dirname(realpathSync(initdb))
}

export function findPgBouncer (): string | undefined {
  return findOnPath('pgbouncer', ['/usr/sbin'])
}

export function required (path: string | undefined, name: string): string {
  if (path === undefined) throw new Error(`${name} is not installed. The npm script that runs this file installs it.`)
  return path
}
