import { StoreError, UnusableStore } from '../../core/errors.js'
import { mastersOf, type RedisClient } from './client.js'

/** An evicted record is a forgotten payment, so a server that may evict is refused. */
export async function assertNoEviction (client: RedisClient): Promise<void> {
  for (const node of mastersOf(client)) {
    // Hosted servers often disable CONFIG, and INFO has the same two settings.
    const info = await node.info('memory').catch((error: unknown) => {
      throw new UnusableStore(`cannot tell whether Redis may evict keys (${StoreError.from(error).message}). Allow INFO, or set "allowEviction"`)
    })
    const limit = /^maxmemory:(\d+)/m.exec(info)?.[1]
    const policy = /^maxmemory_policy:(\S+)/m.exec(info)?.[1] ?? 'not reported'
    if (limit !== '0' && policy !== 'noeviction') {
      throw new UnusableStore(
        `Redis may evict idempotency records, and a retry would then run again (maxmemory-policy is ${policy}). ` +
        'Set it to noeviction, or accept the risk with redisStore(client, { allowEviction: true })'
      )
    }
  }
}
