/** The part of an ioredis `Redis` that the store uses, so that nobody needs ioredis's types to compile. */
export interface RedisNode {
  readonly options: { host?: string, port?: number }
  info: (section: string) => Promise<string>
  call: (command: string, ...args: string[]) => Promise<unknown>
}

/** An ioredis `Redis` or `Cluster`. */
export interface RedisClient {
  readonly status: string
  readonly isCluster: boolean
  readonly options: { keyPrefix?: string }
  defineCommand (name: string, definition: { lua: string }): void
  ping (): Promise<unknown>
  on (event: 'error', listener: (error: Error) => void): unknown
  off (event: 'error', listener: (error: Error) => void): unknown
  disconnect (): void
}

/** The servers that hold keys, in an order that is the same on every call. */
export function mastersOf (client: RedisClient): RedisNode[] {
  if (!client.isCluster) return [client as unknown as RedisNode]
  const address = ({ options }: RedisNode): string => `${options.host}:${options.port}`
  return (client as unknown as { nodes: (role: 'master') => RedisNode[] }).nodes('master')
    .sort((a, b) => address(a).localeCompare(address(b)))
}
