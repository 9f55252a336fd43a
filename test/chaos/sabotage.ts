import { Redis } from 'ioredis'
import pg from 'pg'
import { type IdempotencyStore, postgresStore, redisStore } from '../../lib/index.js'
import type { Store } from './settings.js'

export const SABOTAGES = {
  /** Every write passes for the current owner's. */
  fencing (methods: IdempotencyStore) {
    for (const name of ['renew', 'append', 'complete', 'release']) {
      const write = methods[name]
      methods[name] = async function (this: IdempotencyStore, call) {
        const record = await this.read(call.id)
        return write.call(this, record?.finished === false ? { ...call, token: record.token } : call)
      }
    }

    const { begin } = methods
    if (begin === undefined) return
    methods.begin = function (...options) {
      const transaction = begin.apply(this, options)
      const commit = transaction.commit.bind(transaction)
      transaction.commit = async completion => {
        await transaction.query('UPDATE idempotency_keys SET token = $2, answer = NULL WHERE id = $1', [completion.id, completion.token])
        return commit(completion)
      }
      return transaction
    }
  },

  /** A renewal reports success and extends nothing. */
  renewal (methods: IdempotencyStore) {
    const { renew } = methods
    methods.renew = async function (lease) {
      return lease.leaseMs === 0 ? renew.call(this, lease) : true
    }
  },

  /** A failed request's key is deleted instead of kept, unless its journal has something in it. */
  keep (methods: IdempotencyStore) {
    const { renew } = methods
    methods.renew = async function (lease) {
      const record = lease.leaseMs === 0 ? await this.read(lease.id) : null
      return record?.finished === false && record.journal === '' ? this.release(lease) : renew.call(this, lease)
    }
  },

  /** A key never enters the resume queue, so only a retry can finish it. */
  resume (methods: IdempotencyStore) {
    methods.scheduleResume = async () => {}
  }
}

/** `durability` wraps nothing: it gives the replicated Redis's store `durability: 'unchecked'`. */
export type Sabotage = keyof typeof SABOTAGES | 'durability'

/** The service builds its own store, so the methods are wrapped where all stores of that kind get them. */
export function sabotage (store: Store, how: Sabotage): void {
  if (how === 'durability') return
  const neverOpened = store === 'postgres' ? postgresStore(new pg.Pool()) : redisStore(new Redis({ lazyConnect: true }))
  SABOTAGES[how](Object.getPrototypeOf(neverOpened))
}
