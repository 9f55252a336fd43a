import type { QueryConfig, StoredRecord } from '../../core/store.js'
import { AGAIN, AGAIN_ALONE, Batcher, type BatcherOptions, type BatchResult } from '../batcher.js'
import { batchQuery } from './batch-query.js'
import type { Sessions } from './sessions.js'
import type { RecordRow, RecordState, Template, WriteTemplate } from './statements.js'

export type Found = StoredRecord | null | 'expired'

type Pace = Pick<BatcherOptions<never, never>, 'lanes' | 'eagerCalls' | 'slackMs'>

const MAX_BATCH_CALLS = 256
// A lock timeout, a deadlock or a serialization failure: trying again can help.
const CONTENDED = /^(55P03|40)/
// Bad data, a constraint, a limit or a trigger: one call may be the cause.
const CAUSED_BY_A_CALL = /^(22|23|54|P0)/

export function findBatcher<Call extends { id: string }> (sessions: Sessions, template: Template<Call>, pace: Pace = { lanes: 1 }): Batcher<Call, Found> {
  const query = batchQuery(template, sessions.prepared)
  return batcherOf(sessions, pace, query, (rows: RecordRow[], calls) => {
    const results = new Array<BatchResult<Found>>(calls.length).fill(null)
    for (const [head, content] of rows) {
      const [n, state, fingerprint, token] = head.split(' ') as [string, RecordState, string, string]
      results[Number(n) - 1] = toFound(state, fingerprint, token, content)
    }
    return results
  })
}

export function writeBatcher<Call extends { id: string }> (sessions: Sessions, template: WriteTemplate<Call>, pace: Pace = { lanes: 1 }): Batcher<Call, boolean> {
  const query = batchQuery(template, sessions.prepared)
  const busyQuery = batchQuery({ ...template, name: 'busy', sql: template.busySql }, sessions.prepared)
  return batcherOf(sessions, pace, query, async (written: Array<[n: string]>, calls) => {
    const results = new Array<BatchResult<boolean>>(calls.length).fill(written.length === calls.length)
    if (written.length === calls.length) return results
    // If this cannot be told, only the calls that were not written are in doubt.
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
  pace: Pace,
  query: (calls: Call[]) => QueryConfig,
  toResults: (rows: Row[], calls: Call[]) => Array<BatchResult<Result>> | Promise<Array<BatchResult<Result>>>
): Batcher<Call, Result> {
  async function send (calls: Call[]): Promise<Array<BatchResult<Result>>> {
    const outcome = await sessions.run<Row>(query(calls))
    if (outcome.kind === 'rows') return toResults(outcome.rows, calls)
    const hasNeighbours = calls.some(call => call.id !== calls[0]!.id)
    if (CONTENDED.test(outcome.sqlState) || (hasNeighbours && CAUSED_BY_A_CALL.test(outcome.sqlState))) return calls.map(() => AGAIN_ALONE)
    throw outcome.error
  }
  return new Batcher({ ...pace, maxBatchCalls: MAX_BATCH_CALLS, timeoutMs: sessions.timeoutMs, recordOf: call => call.id, send })
}

function toFound (state: RecordState, fingerprint: string, token: string, content: string): BatchResult<Found> {
  switch (state) {
    case 'finished': return { finished: true, fingerprint, answer: content }
    case 'running':
    case 'lapsed': return { finished: false, fingerprint, token, lapsed: state === 'lapsed', journal: content }
    case 'busy': return AGAIN
    case 'expired': return 'expired'
  }
}
