import { type EventEmitter, once } from 'node:events'
import { StoreError, UnusableStore } from '../../core/errors.js'

/** The part of an ioredis `Redis` that the store uses, so that nobody needs ioredis's types to compile. */
export interface RedisNode {
  readonly options: { host?: string, port?: number }
  readonly stream?: { cork: () => void, uncork: () => void }
  info: (section: string) => Promise<string>
  call: (command: string, ...args: string[]) => Promise<unknown>
}

/** An ioredis `Redis` or `Cluster`. */
export interface RedisClient {
  readonly status: string
  readonly isCluster: boolean
  readonly options: { keyPrefix?: string, redisOptions?: object }
  defineCommand (name: string, definition: { lua: string }): void
  connect (): Promise<void>
  ping (): Promise<unknown>
  on (event: 'error' | 'ready', listener: (error: Error) => void): unknown
  off (event: 'error' | 'ready', listener: (error: Error) => void): unknown
  disconnect (): void
}

/** A command alone would wait out ioredis's retries and then hide the cause, or with no offline queue fail too early. */
export async function assertConnected (client: RedisClient): Promise<void> {
  try {
    // The client reports the same failure, with its cause, as an event.
    if (client.status === 'wait') client.connect().catch(() => {})
    if (client.status !== 'ready' && client.status !== 'end') await once(client as unknown as EventEmitter, 'ready')
    await client.ping()
  } catch (error) {
    throw new UnusableStore(`cannot reach Redis: ${StoreError.from(error).message}`)
  }
}

/** The servers that hold keys. */
export function mastersOf (client: RedisClient): RedisNode[] {
  if (!client.isCluster) return [client as unknown as RedisNode]
  return (client as unknown as { nodes: (role: 'master') => RedisNode[] }).nodes('master')
}

/** An order that is the same on every call, which a cursor needs. */
export function byAddress (a: RedisNode, b: RedisNode): number {
  const address = ({ options }: RedisNode): string => `${options.host}:${options.port}`
  return address(a).localeCompare(address(b))
}
