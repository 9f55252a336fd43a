import { StoreError } from '../../core/errors.js'
import type { QueryConfig, StoredRecord } from '../../core/store.js'
import { AGAIN, AGAIN_ALONE, Batcher, type BatcherOptions, type BatchResult, NO_ROOM } from '../batcher.js'
import { batchQuery } from './batch-query.js'
import { type Sessions, StatementError } from './sessions.js'
import type { RecordRow, RecordState, Template, WriteTemplate } from './statements.js'

export type Found = StoredRecord | null | 'expired'

type BatchOptions = Pick<BatcherOptions<never, never>, 'lanes' | 'eagerCalls' | 'lingerMs'>

const MAX_BATCH_CALLS = 256
// This is faster than `split`, which looks each part up in V8's table of strings.
const HEAD = /^(\d+) (\S+) ?(\S*) ?(\S*)/
// After a lock timeout, a deadlock or a serialization failure, a second try can succeed.
const CONTENDED = /^(55P03|40)/
// One call can fail its whole batch through bad data, a constraint, a limit or a trigger.
const CAUSED_BY_A_CALL = /^(22|23|54|P0)/

export function findBatcher<Call extends { id: string }> (
  sessions: Sessions, template: Template<Call>, options: BatchOptions = { lanes: 1 }
): Batcher<Call, Found> {
  const query = batchQuery(template, sessions.prepared)
  return batcherOf(sessions, options, query, (rows: RecordRow[], calls) => {
    const results = new Array<BatchResult<Found>>(calls.length).fill(null)
    for (const [head, content] of rows) {
      const [, n, state, fingerprint, token] = HEAD.exec(head) as unknown as [string, string, RecordState, string, string]
      results[Number(n) - 1] = toFound(state, fingerprint, token, content)
    }
    return results
  })
}

export function writeBatcher<Call extends { id: string }> (
  sessions: Sessions, template: WriteTemplate<Call>, options: BatchOptions = { lanes: 1 }
): Batcher<Call, boolean> {
  const query = batchQuery(template, sessions.prepared)
  const busyQuery = batchQuery({ ...template, name: 'busy', sql: template.busySql }, sessions.prepared)
  return batcherOf(sessions, options, query, async (written: Array<[n: string]>, calls) => {
    const results = new Array<BatchResult<boolean>>(calls.length).fill(written.length === calls.length)
    if (written.length === calls.length) return results
    // A call that was not written either met a locked row or does not own its key. If we cannot ask which, we retry it.
    await sessions.rows<[n: string]>(busyQuery(calls)).then(
      busy => { for (const [n] of busy) results[Number(n) - 1] = AGAIN },
      () => results.fill(AGAIN)
    )
    for (const [n] of written) results[Number(n) - 1] = true
    return results
  })
}

function batcherOf<Call extends { id: string }, Row extends Array<string | null>, Result> (
  sessions: Sessions,
  options: BatchOptions,
  query: (calls: Call[]) => QueryConfig,
  toResults: (rows: Row[], calls: Call[]) => Array<BatchResult<Result>> | Promise<Array<BatchResult<Result>>>
): Batcher<Call, Result> {
  async function run (calls: Call[]): Promise<Array<BatchResult<Result>>> {
    try {
      return await toResults(await sessions.rows<Row>(query(calls)), calls)
    } catch (error) {
      if (!(error instanceof StatementError)) throw error
      const hasOtherKeys = calls.some(call => call.id !== calls[0]!.id)
      const mayPassAlone = CONTENDED.test(error.sqlState) || (hasOtherKeys && CAUSED_BY_A_CALL.test(error.sqlState))
      if (!mayPassAlone) throw error
      return calls.map(() => AGAIN_ALONE)
    }
  }

  // A batch that is overdue gives up its lane, so that the calls behind it do not pile up during a stall. Each of
  // its calls then gets a promise of its own result, which the caller's promise adopts.
  function send (calls: Call[]): Promise<Array<BatchResult<Result>>> {
    const results = run(calls)
    const lateResult = async (i: number): Promise<unknown> => {
      const result = (await results)[i]
      if (typeof result === 'symbol') throw new StoreError('Postgres did not take the call in time', false)
      return result
    }
    return sessions.deadlines.limit(() => results).catch(() => calls.map((_, i) => lateResult(i) as Result))
  }

  const { timeoutMs } = sessions
  return new Batcher({ ...options, maxBatchCalls: MAX_BATCH_CALLS, timeoutMs, recordOf: call => call.id, send })
}

function toFound (state: RecordState, fingerprint: string, token: string, content: string): BatchResult<Found> {
  switch (state) {
    case 'finished': return { finished: true, fingerprint, answer: content }
    case 'running':
    case 'lapsed': return { finished: false, fingerprint, token, lapsed: state === 'lapsed', journal: content }
    case 'busy': return AGAIN
    case 'no-room': return NO_ROOM
    case 'expired': return 'expired'
  }
}
