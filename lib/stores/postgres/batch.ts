import type { Deadlines } from '../../core/deadlines.js'
import type { StoredRecord } from '../../core/store.js'
import { AGAIN, AGAIN_ALONE, type BatchResult } from '../batcher.js'
import { runStatement } from './loan.js'
import type { Names } from './names.js'
import type { PostgresPool } from './pool.js'

export interface Call {
  kind: 'claim' | 'read' | 'takeOver' | 'renew' | 'append' | 'complete' | 'release' | 'purge'
  id: string
  token: string
  /** A claim's fingerprint, a takeover's previous token, journal text, or an answer. */
  detail: string
  leaseMs: number
  ttlMs: number
}

export type Result = boolean | StoredRecord | null | 'expired'

type State = 'refused' | 'busy' | 'expired' | 'finished' | 'lapsed' | 'running'
type Row = [callNumber: string, state: State, fingerprint: string, token: string, content: string]

// A lock timeout, a deadlock or a serialization failure: trying again can help.
const CONTENDED = /^(55P03|40)/
// Bad data, a constraint, a limit or a trigger: one call may be the cause.
const CAUSED_BY_A_CALL = /^(22|23|54|P0)/

export async function sendBatch (pool: PostgresPool, deadlines: Deadlines, names: Names, calls: Call[]): Promise<Array<BatchResult<Result>>> {
  const sql = `SELECT call_number::text, state, record_fingerprint, record_token, content FROM ${names.batch}($1, $2, $3, $4, $5, $6, $7, $8, $9)`
  const outcome = await runStatement<Row>(pool, deadlines, sql, toParameters(calls))
  if (outcome.kind === 'refused') {
    const hasNeighbours = calls.some(call => call.id !== calls[0]!.id)
    if (CONTENDED.test(outcome.sqlState) || (hasNeighbours && CAUSED_BY_A_CALL.test(outcome.sqlState))) return calls.map(() => AGAIN_ALONE)
    throw outcome.error
  }
  const results = calls.map<BatchResult<Result>>(({ kind }) => kind === 'claim' || kind === 'read' ? null : true)
  for (const row of outcome.rows) results[Number(row[0]) - 1] = toResult(row)
  return results
}

// Answers travel as one binary parameter, which needs no escaping and may hold NUL.
function toParameters (calls: Call[]): unknown[] {
  const lengths = calls.map(({ kind, detail }) => kind === 'complete' ? Buffer.byteLength(detail) : 0)
  const answers = Buffer.allocUnsafe(lengths.reduce((sum, length) => sum + length, 0))
  let end = 0
  const starts = calls.map(({ kind, detail }) => {
    const start = end + 1
    if (kind === 'complete') end += answers.write(detail, end)
    return start
  })
  return [
    calls.map(call => call.kind),
    calls.map(call => call.id),
    calls.map(call => call.token),
    calls.map(call => call.kind === 'complete' ? '' : call.detail),
    calls.map(call => call.leaseMs),
    calls.map(call => call.ttlMs),
    starts,
    lengths,
    answers
  ]
}

function toResult ([, state, fingerprint, token, content]: Row): BatchResult<Result> {
  switch (state) {
    case 'finished': return { finished: true, fingerprint, answer: Buffer.from(content, 'hex').toString() }
    case 'running':
    case 'lapsed': return { finished: false, fingerprint, token, lapsed: state === 'lapsed', journal: content }
    case 'refused': return false
    case 'busy': return AGAIN
    case 'expired': return 'expired'
  }
}
