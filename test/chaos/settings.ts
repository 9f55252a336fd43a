export const INSTANCES = 3
export const ACCOUNTS = ['north', 'south', 'east']
export const secretOf = (account: string) => `secret-of-${account}`

export const LEASE_MS = 1000
/** Longer than the lease, so that only renewal keeps the plain route's key. */
export const PLAIN_HANDLER_MS = 1600
export const STEPS = ['hold', 'capture']

export type Store = 'postgres' | 'redis'
