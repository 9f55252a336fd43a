import { type Answer, decodeAnswer } from './answer.js'
import { StoreError } from './errors.js'
import { FORMAT_PREFIX, sameCredentials } from './identity.js'
import { parseJournal } from './journal.js'
import type { FinishedRecord, StoredRecord, UnfinishedRecord } from './store.js'

export type RefusalReason =
  | 'otherRequest' | 'otherCredentials' | 'inProgress' | 'outcomeUnknown' | 'notStored' | 'storeUnavailable' | 'commitFailed'

/** What a client gets in place of an answer from its own run of the handler. */
export type Verdict =
  | { kind: 'replay', answer: Answer }
  | { kind: 'refuse', reason: RefusalReason }

export type UnfinishedState = 'running' | 'released' | 'abandoned'

export function refuse (reason: RefusalReason): Verdict {
  return { kind: 'refuse', reason }
}

export function assertKnownFormat (record: StoredRecord): void {
  if (!record.fingerprint.startsWith(FORMAT_PREFIX)) {
    throw new StoreError('the record has a format that this version of the plugin does not know', false)
  }
}

export function stateOf (record: UnfinishedRecord): UnfinishedState {
  if (!record.lapsed) return 'running'
  return parseJournal(record.journal).releasedBy.has(record.token) ? 'released' : 'abandoned'
}

/** For a record that is finished, or is another request's. */
export function verdictOf (record: StoredRecord, fingerprint: string): Verdict {
  if (record.finished && record.fingerprint === fingerprint) return replayOf(record)
  assertKnownFormat(record)
  return refuse(sameCredentials(record.fingerprint, fingerprint) ? 'otherRequest' : 'otherCredentials')
}

export function replayOf (record: FinishedRecord): Verdict {
  const answer = decodeAnswer(record.answer)
  return answer === null ? refuse('notStored') : { kind: 'replay', answer }
}
