// The statements that the store puts around a handler's own.
import type { Completion } from '../../core/store.js'
import { batchQuery } from './batch-query.js'
import type { Names } from './names.js'
import type { Statement } from './pipeline.js'

const own = (text: string, values: Statement['values']): Statement => ({ text, values, prepare: true })

export const BEGIN = own('BEGIN', [])
const COMMIT = own('COMMIT', [])

/** Limits each of the transaction's statements, and its wait for a lock. A stricter limit stays. */
export function limitWaits (statementMs: number, lockMs: number): Statement {
  const lower = (setting: string, ms: number): string => `CASE
    WHEN current_setting('${setting}')::interval NOT BETWEEN '1 ms' AND '${ms} ms' THEN set_config('${setting}', '${ms}', true) END`
  return own(`SELECT ${lower('lock_timeout', lockMs)}, ${lower('statement_timeout', statementMs)}`, [])
}

/** Fails a transaction that is older than `ms`, by dividing by zero. Postgres has no setting for this before version 17. */
export function failAfter (ms: number): Statement {
  return own(`SELECT 1 / (clock_timestamp() < now() + interval '${ms} ms')::int`, [])
}

const HANDLER_ROLE = 'fastify_idempotency_key.handler_role'
const TAKE_ROLE = `SELECT set_config('${HANDLER_ROLE}', current_setting('role'), true), set_config('role', $1, true)`
const RESTORE_ROLE = `set_config('role', current_setting('${HANDLER_ROLE}'), true)`

/**
 * Makes a transaction's last statements. They store the answers and commit durably, or fail if any attempt has lost its
 * key. A role that the handler set may have no grant on the key table, so given a `role`, they store the answers under
 * that one. The handler's role is then restored for the triggers that run at the commit.
 */
export type CommitStatements = (completions: Completion[], role: string | null) => Statement[]

export function commitStatementsFor (names: Names): CommitStatements {
  function storeAnswers (otherColumns: string): (completions: Completion[]) => Statement {
    const call = `${names.commit}(id, token, "ttlMs", answer)`
    const query = batchQuery<Completion>({
      name: 'commit',
      members: ['id', 'token', 'ttlMs', 'answer'],
      sql: (calls, isBatch) => `SELECT ${isBatch ? `count(${call})` : call}${otherColumns} FROM ${calls}`
    }, true)
    return completions => {
      const { text, values } = query(completions)
      return own(text, values!.map(value => Buffer.isBuffer(value) ? value : String(value)))
    }
  }
  const store = storeAnswers('')
  const storeAndRestoreRole = storeAnswers(`, ${RESTORE_ROLE}`)

  return (completions, role) => role === null
    ? [store(completions), COMMIT]
    : [own(TAKE_ROLE, [role]), storeAndRestoreRole(completions), COMMIT]
}
