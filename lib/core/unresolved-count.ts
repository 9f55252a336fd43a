import { keyOf } from './identity.js'
import type { TimedStore } from './timed-store.js'

/** Counting stops here, so that a flood of unresolved keys does not add to the store's load. */
const MAX_COUNTED = 10_000

export interface UnresolvedCount {
  /** The abandoned and the released keys, up to 10,000. */
  count: number
  /**
   * How long the oldest of those has been without an owner, or 0 if there are none. It is null on a store of your own
   * whose `listLapsed` gives no `lapsedMs`.
   */
  oldestAgeMs: number | null
}

export interface CountOptions {
  /** Once it is aborted, no further page is read, and the count rejects. */
  signal?: AbortSignal
}

/** Each page of the lapsed records that belong to keys, as pairs of an id and its age. No id comes twice. */
export async function * lapsedPages (store: TimedStore): AsyncGenerator<Array<[id: string, lapsedMs?: number]>, void> {
  // A Redis scan may name a key twice.
  const seen = new Set<string>()
  let cursor: string | null = null
  do {
    const page = await store.listLapsed(cursor)
    const found: Array<[string, number?]> = []
    for (const [i, id] of page.ids.entries()) {
      // A store's own records, such as the one that checks it at start-up, have no key.
      if (!seen.has(id) && keyOf(id) !== '') found.push([id, page.lapsedMs?.[i]])
      seen.add(id)
    }
    yield found
    cursor = page.cursor
  } while (cursor !== null)
}

/** It reads no record, so it also counts those that this version cannot open. */
export async function countUnresolved (store: TimedStore, { signal }: CountOptions): Promise<UnresolvedCount> {
  let count = 0
  let oldestAgeMs: number | null = 0
  for await (const page of lapsedPages(store)) {
    signal?.throwIfAborted()
    for (const [, lapsedMs] of page) {
      oldestAgeMs = lapsedMs === undefined || oldestAgeMs === null ? null : Math.max(oldestAgeMs, lapsedMs)
    }
    count += page.length
    if (count >= MAX_COUNTED) break
  }
  return { count: Math.min(count, MAX_COUNTED), oldestAgeMs }
}
