import { randomUUID } from 'node:crypto'
import type { Claim, IdempotencyStore } from '../../lib/index.js'
import { resumeContract, storeContract } from '../../lib/testing/index.js'

/** Opens a store until the test ends. A fault that it reports in the background fails the test. */
export async function openStore (t, store: IdempotencyStore, timeoutMs = 10_000) {
  await store.open?.({ timeoutMs, onError: error => t.error(error) })
  t.teardown(() => store.close?.())
  return store
}

export async function assertContract (t, store: IdempotencyStore) {
  await openStore(t, store)
  for (const { name, run } of storeContract) await t.resolves(run(store), name)
  if (store.takeResumes !== undefined) await Promise.all(resumeContract.map(({ name, run }) => t.resolves(run(store), name)))
}

export function newClaim (id: string, overrides: Partial<Claim> = {}): Claim {
  return { id, token: randomUUID(), fingerprint: 'v1.fingerprint', leaseMs: 60_000, ttlMs: 60_000, ...overrides }
}
