// Each kind of store call has one statement. It takes any number of calls as the rows of `call`, numbered by `n`.
import type { Claim, Completion, JournalWrite, Lease, Owner, TakeOver } from '../../core/store.js'
import { MAX_REPLY_BYTES } from '../batcher.js'
import type { Names } from './names.js'
import { FIRST_TOKEN, JOURNAL_AFTER_TAKEOVER, leaseEnd, wholeJournal } from './side-tables.js'
import { stepHashesSql } from './record-step.js'

/** `sql` is given the FROM item that yields the calls, with a column for each of `members`. */
export interface Template<Call> {
  name: string
  members: Array<keyof Call & string>
  sql: (calls: string, isBatch: boolean) => string
}

/** It returns the numbers of the calls that it wrote. `busySql` returns those that it skipped only because of a lock. */
export interface WriteTemplate<Call> extends Template<Call> {
  busySql: Template<Call>['sql']
}

export interface Templates {
  /** It returns no row for a call that created its record. It does not read the side tables. */
  claim: Template<Claim>
  read: Template<{ id: string }>
  takeOver: WriteTemplate<TakeOver>
  renew: WriteTemplate<Lease>
  append: WriteTemplate<JournalWrite>
  /** These two write to the side tables, and leave the key's row as it is. */
  renewInSideTable: WriteTemplate<Lease>
  appendInSideTable: WriteTemplate<JournalWrite>
  complete: WriteTemplate<Completion>
  release: WriteTemplate<Owner>
  /** Deletes an expired row that the reaper has not reached. */
  purge: WriteTemplate<{ id: string }>
}

type Lock = 'UPDATE' | 'NO KEY UPDATE' | 'KEY SHARE'
type Change = (locked: (lock: Lock, columns?: string) => string) => string

export type RecordState = 'busy' | 'expired' | 'finished' | 'lapsed' | 'no-room' | 'running'
/**
 * The head is `<n> <state> <fingerprint> <token>`, because splitting a string costs less than pg's parsing of more
 * columns.
 */
export type RecordRow = [head: string, answerOrJournal: string]

const after = (ms: string): string => `now() + (${ms}) * interval '1 millisecond'`

const LEASE_END = after('call."leaseMs"')
const EXPIRY = after('call."leaseMs" + call."ttlMs"')
export const UNFINISHED = 'k.answer IS NULL AND k.expires_at > now()'
const OWNED = `k.token = call.token AND ${UNFINISHED}`

// The size of the records before this one in the reply. Postgres knows a value's length without reading the value.
const BYTES_BEFORE = `sum(coalesce(octet_length(answer), octet_length(journal)))
  OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)`

function recordRow (isBatch: boolean): string {
  const isFull = isBatch ? `${BYTES_BEFORE} >= ${MAX_REPLY_BYTES}` : 'false'
  return `concat_ws(' ', n,
    CASE
      WHEN owner IS NULL THEN 'busy'
      WHEN expires_at <= now() THEN 'expired'
      WHEN ${isFull} THEN 'no-room'
      WHEN answer IS NOT NULL THEN 'finished'
      WHEN lease_until <= now() THEN 'lapsed'
      ELSE 'running'
    END,
    bound_to, owner), CASE WHEN ${isFull} THEN NULL ELSE coalesce(answer, convert_to(journal, 'UTF8')) END`
}

export function templatesFor (names: Names): Templates {
  const { table, steps, leases } = names
  const record = (leaseUntil: string, journal: string): string => `LATERAL (
    SELECT k.token AS owner, k.fingerprint AS bound_to, ${leaseUntil} AS lease_until, k.expires_at,
      ${journal} AS journal, k.answer
    FROM ${table} k WHERE k.id = call.id LIMIT 1
  ) record`
  const ifUnfinished = (value: string): string => `CASE WHEN k.answer IS NULL THEN ${value} END`
  const wholeRecord = record(ifUnfinished(leaseEnd(names)), ifUnfinished(wholeJournal(names)))

  // A write skips a locked row, so that the other calls in its batch do not wait. `change` is given a function
  // that returns the FROM items for the calls and their rows, under the lock that it names.
  function write<Call> (
    name: string, members: Template<Call>['members'], condition: string, change: Change
  ): WriteTemplate<Call> {
    const row = (columns: string): string => `SELECT ${columns} FROM ${table} k WHERE k.id = call.id AND ${condition}`
    return {
      name,
      members,
      sql: calls => change((lock, columns = 'k.ctid AS place') =>
        `${calls}, LATERAL (${row(columns)} FOR ${lock} SKIP LOCKED) locked`),
      busySql: calls => `SELECT n::text FROM ${calls}, LATERAL (${row('1')} LIMIT 1) writable`
    }
  }
  // A step that commits in the app's transaction conflicts with the lock UPDATE, and not with NO KEY UPDATE.
  const update = (lock: Lock, assignments: string): Change => locked =>
    `UPDATE ${table} k SET ${assignments} FROM ${locked(lock)} WHERE k.ctid = locked.place RETURNING n::text`
  const remove: Change = locked =>
    `DELETE FROM ${table} k USING ${locked('UPDATE')} WHERE k.ctid = locked.place RETURNING n::text`
  const insertInSideTable = (keyColumn: string, insert: string): Change => locked =>
    `WITH owned AS MATERIALIZED (SELECT * FROM ${locked('KEY SHARE', keyColumn)}), added AS (${insert}) SELECT n::text FROM owned`
  // The row is deleted and inserted again, which fails the former owner's open steps. See record-step.ts.
  const replaceOwner: Change = locked => `WITH taken AS (
      DELETE FROM ${table} k USING ${locked('UPDATE')} WHERE k.ctid = locked.place
      RETURNING call.*, k.fingerprint, k.reap_after, ${JOURNAL_AFTER_TAKEOVER} AS journal
    ), added AS (
      INSERT INTO ${table} (id, token, fingerprint, journal, lease_until, expires_at, reap_after)
      SELECT id, token, fingerprint, journal, ${LEASE_END}, ${EXPIRY}, reap_after FROM taken call
    ) SELECT n::text FROM taken`

  return {
    // Rows are inserted in key order, so that two batches cannot deadlock. A claim that loses a race to insert
    // cannot see the winner's row in this snapshot: it comes back busy, and is sent again.
    claim: {
      name: 'claim',
      members: ['id', 'token', 'fingerprint', 'leaseMs', 'ttlMs', 'answerTtlMs'],
      sql: (calls, isBatch) => `WITH looked_up AS MATERIALIZED (
          SELECT * FROM ${calls} LEFT JOIN ${record('k.lease_until', "''::text")} ON true
        ), created AS (
          INSERT INTO ${table} AS k (id, token, fingerprint, lease_until, expires_at, reap_after)
          SELECT id, token, fingerprint, ${LEASE_END}, ${EXPIRY}, ${after('least(call."ttlMs", call."answerTtlMs")')}
          FROM looked_up call WHERE owner IS NULL ORDER BY id COLLATE "C"
          ON CONFLICT (id) DO NOTHING
          RETURNING k.id, k.token
        )
        SELECT ${recordRow(isBatch)} FROM looked_up WHERE owner IS NOT NULL OR (id, token) NOT IN (SELECT id, token FROM created)`
    },
    read: {
      name: 'read',
      members: ['id'],
      sql: (calls, isBatch) => `SELECT ${recordRow(isBatch)} FROM ${calls}, ${wholeRecord}`
    },
    takeOver: write(
      'takeOver',
      ['id', 'token', 'previousToken', 'leaseMs', 'ttlMs'],
      `${UNFINISHED} AND (k.token = call.token OR k.token = call."previousToken" AND ${leaseEnd(names)} <= now())`,
      replaceOwner
    ),
    renew: write(
      'renew',
      ['id', 'token', 'leaseMs', 'ttlMs'],
      OWNED,
      update('NO KEY UPDATE', `lease_until = ${LEASE_END}, expires_at = ${EXPIRY}`)
    ),
    append: write('append', ['id', 'token', 'text'], OWNED, update('NO KEY UPDATE', 'journal = k.journal || call.text')),
    // This cannot move the record's expiry, so it refuses once half of the time to live is used up.
    renewInSideTable: write(
      'renewInSideTable',
      ['id', 'token', 'leaseMs', 'ttlMs'],
      `${OWNED} AND k.expires_at > ${after('call."leaseMs" + call."ttlMs" / 2')}`,
      insertInSideTable('k.lease_until', `INSERT INTO ${leases} (id, token, extends, lease_until)
        SELECT id, token, lease_until, ${LEASE_END} FROM owned call ON CONFLICT DO NOTHING`)
    ),
    // It also marks each step as confirmed, so that the app's transaction cannot record that step again.
    appendInSideTable: write(
      'appendInSideTable',
      ['id', 'token', 'text'],
      OWNED,
      insertInSideTable(`${FIRST_TOKEN} AS first_token`, `INSERT INTO ${steps} (id, first_token, token, step, line)
        SELECT id, first_token, token, NULL, text FROM owned
        UNION ALL SELECT id, first_token, '', step, '' FROM owned, LATERAL (${stepHashesSql('text')}) recorded
        ON CONFLICT DO NOTHING`)
    ),
    complete: write(
      'complete',
      ['id', 'token', 'answer', 'ttlMs'],
      'k.token = call.token AND k.expires_at > now()',
      update('UPDATE', `answer = coalesce(k.answer, call.answer), journal = '', expires_at = ${after('call."ttlMs"')}`)
    ),
    release: write('release', ['id', 'token'], OWNED, remove),
    purge: write('purge', ['id'], 'k.expires_at <= now()', remove)
  }
}

/**
 * Deletes the due rows that have expired, postpones the other due rows, and returns how many it handled.
 * A key with no answer outlives its `reap_after` by weeks, and every pass would otherwise read it again.
 * It may still get an answer that expires sooner, so it is checked again hourly. A running key is left alone,
 * because changing its row would fail its owner's SERIALIZABLE transaction.
 */
export function reapSql (names: Names, maxRows: number): string {
  const { table } = names
  return `WITH due AS MATERIALIZED (
      SELECT ctid AS place, expires_at <= now() AS expired FROM ${table} k
      WHERE reap_after <= now() AND CASE WHEN ${UNFINISHED} THEN ${leaseEnd(names)} <= now() ELSE true END
      ORDER BY reap_after LIMIT ${maxRows} FOR UPDATE SKIP LOCKED
    ), deleted AS (
      DELETE FROM ${table} WHERE ctid = ANY (ARRAY(SELECT place FROM due WHERE expired))
    ), postponed AS (
      UPDATE ${table} SET reap_after = least(expires_at, now() + interval '1 hour')
      WHERE ctid = ANY (ARRAY(SELECT place FROM due WHERE NOT expired))
    ) SELECT count(*)::text FROM due`
}

/**
 * Deletes the renewals that have run out, and from one page of the steps table, the lines whose record is finished
 * or gone. The page starts after the id in $1. It returns how many lines it deleted, and where the next page starts.
 */
export function reapSideTablesSql ({ table, steps, leases }: Names, pageRows: number): string {
  return `WITH page AS MATERIALIZED (
      SELECT id FROM ${steps} WHERE id > $1 ORDER BY id LIMIT ${pageRows}
    ), lines AS (
      DELETE FROM ${steps} WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM ${steps} s WHERE id > $1 AND id <= (SELECT max(id) FROM page)
        AND first_token IS DISTINCT FROM (SELECT ${FIRST_TOKEN} FROM ${table} k WHERE k.id = s.id AND ${UNFINISHED})
        FOR UPDATE SKIP LOCKED
      )) RETURNING 1
    ), renewals AS (
      DELETE FROM ${leases} WHERE ctid = ANY (ARRAY(SELECT ctid FROM ${leases} WHERE lease_until <= now() FOR UPDATE SKIP LOCKED))
    ) SELECT (SELECT count(*) FROM lines)::text, CASE WHEN count(*) = ${pageRows} THEN max(id) ELSE '' END FROM page`
}

/** Deletes the finished record that `verifyCalls` leaves, so that start-up adds no row to the table. */
export function deleteVerifiedSql ({ table }: Names): string {
  return `DELETE FROM ${table} WHERE id LIKE '@start-up-%' AND fingerprint = 'start-up' AND answer IS NOT NULL`
}
