// What start-up asks of each server that holds keys.
import { randomUUID } from 'node:crypto'
import { type StoreError, UnusableStore } from '../../core/errors.js'
import type { Connection } from './connection.js'

export const DURABILITIES = ['aof', 'replica', 'unchecked'] as const
export type Durability = typeof DURABILITIES[number]

const DURABILITY_CHOICES =
  "Choose with redisStore(client, { durability }): 'aof', the default, needs \"appendonly yes\"; " +
  "'replica' needs a replica, and is for managed services with no append-only file; " +
  "'unchecked' needs nothing, and accepts that a crash or a failover can run a request twice"

/** An evicted record is a request that runs again, so a server that may evict is refused. */
export async function assertNoEviction (connection: Connection): Promise<void> {
  const info = await readInfo(connection, 'memory', 'may evict keys', 'Allow INFO, or set "allowEviction"')
  const limit = /^maxmemory:(\d+)/m.exec(info)?.[1]
  const policy = /^maxmemory_policy:(\S+)/m.exec(info)?.[1] ?? 'not reported'
  if (limit !== '0' && policy !== 'noeviction') {
    throw new UnusableStore(
      `Redis may evict idempotency records, and a retry would then run again (maxmemory-policy is ${policy}). ` +
      'Set it to noeviction, or accept the risk with redisStore(client, { allowEviction: true })'
    )
  }
}

export async function assertDurable (connection: Connection, durability: Durability): Promise<void> {
  if (durability === 'unchecked') return
  const [section, proof, lack] = durability === 'aof'
    ? ['persistence', /^aof_enabled:1/m, 'append-only file'] as const
    : ['replication', /^slave\d+:.*state=online/m, 'replica'] as const
  if (proof.test(await readInfo(connection, section, 'is durable', `Allow INFO. ${DURABILITY_CHOICES}`))) return
  throw new UnusableStore(`Redis has no ${lack}, so after a crash every retry would run again. ${DURABILITY_CHOICES}`)
}

/** Managed services often disable CONFIG, and INFO has the same settings. */
async function readInfo (connection: Connection, section: string, question: string, advice: string): Promise<string> {
  return await connection.send('info', [section]).catch((error: StoreError) => {
    throw new UnusableStore(`cannot tell whether Redis ${question} (${error.message}). ${advice}`)
  }) as string
}

/**
 * Tries each command by itself. A refusal inside a script does not name the command, and some commands are
 * needed only later, as when a replica attaches. Redis checks rights first, so this works on a full server too.
 */
export async function assertRights (
  connection: Connection,
  prefix: string,
  durability: Durability,
  isCluster: boolean,
  hasIndex: boolean
): Promise<void> {
  const key = `${prefix}@start-up-${randomUUID()}`
  const commands: Array<[command: string, ...args: string[]]> = [
    ['eval', 'return 1', '0'],
    ['evalsha', '0'.repeat(40), '0'],
    ['set', key, '', 'PX', '60000'],
    ['append', key, ''],
    ['get', key],
    ['mget', key],
    ['strlen', key],
    ['pttl', key],
    ['pexpire', key, '60000'],
    ['del', key],
    ['scan', '0', 'COUNT', '1']
  ]
  if (durability !== 'unchecked') commands.push(['time'], ['wait', '0', '1'])
  if (isCluster) commands.push(['asking'])
  if (hasIndex) {
    commands.push(['getrange', key, '0', '0'], ['zadd', key, 'XX', '0', ''])
    commands.push(['zrem', key, ''], ['zrangebylex', key, '-', '+'])
  }

  for (const [command, ...args] of commands) {
    await connection.send(command, args).catch(({ message }: StoreError) => {
      if (!/^NOPERM|unknown command/.test(message)) return
      const right = /\bkeys?\b/.test(message.split(',')[0]!) ? `~${prefix}*` : `+${command}`
      throw new UnusableStore(
        `Redis refuses ${command.toUpperCase()}, which the store needs (ACL rule "${right}"): ${message}`
      )
    })
  }
}

/** True of a server that is full, read-only or short of a replica. It may recover, so start-up goes on. */
export function refusesWritesForNow ({ message }: StoreError): boolean {
  return /\b(OOM|READONLY|MISCONF|NOREPLICAS)\b|Redis replicas confirmed/.test(message)
}
