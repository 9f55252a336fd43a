// What becomes of an answer when its attempt turns out not to own the unfinished record. Null: it stands.
import { refuse, replayOf, type Verdict } from './record.js'
import type { Claim, Completion, StoredRecord } from './store.js'
import type { TimedStore } from './timed-store.js'

/** If the record is gone, the answer is still the first one. If it has a new owner, that owner's is. */
export async function saveAsFormerOwner (store: TimedStore, claim: Claim, completion: Completion): Promise<Verdict | null> {
  const record = await store.claim(claim)
  if (record === null || (!record.finished && record.token === completion.token)) {
    return await store.complete(completion) ? null : refuse('inProgress')
  }
  // The key has gone to another request, so no retry could fetch this answer.
  return record.fingerprint === completion.fingerprint ? deferTo(record) : null
}

/** Null if the commit landed after all. `otherwise` is for a key that no attempt at this request holds. */
export async function lookUpCommit (store: TimedStore, completion: Completion, otherwise: Verdict): Promise<Verdict | null> {
  const record = await store.read(completion.id)
  if (record?.fingerprint !== completion.fingerprint) return otherwise
  // Another attempt may have committed the same text. Only the one that finished a record can finish it again.
  const landed = record.finished && record.answer === completion.answer && await store.complete(completion)
  return landed ? null : deferTo(record)
}

function deferTo (record: StoredRecord): Verdict {
  return record.finished ? replayOf(record) : refuse('inProgress')
}
