// At REPEATABLE READ and above, a transaction cannot update a row that has changed since its snapshot. So whatever an
// attempt writes while its own transaction may be open goes into two side tables, and leaves the key's row alone:
// journal lines into the steps table, and lease renewals into the leases table. This file has the SQL expressions
// that read a key's row `k` together with them.
import type { Names } from './names.js'

// A takeover puts the line `first-token <token>` before the journal, and storing the answer clears it. The line is not
// JSON on purpose: a version that does not read the side tables then refuses the key, instead of repeating its steps.
const LABEL = 'first-token '
const WAS_TAKEN_OVER = `starts_with(k.journal, '${LABEL}')`

/** The token that created the record. Steps are filed under it, so a later record with the same id never sees them. */
export const FIRST_TOKEN =
  `CASE WHEN ${WAS_TAKEN_OVER} THEN substr(split_part(k.journal, chr(10), 1), ${LABEL.length + 1}) ELSE k.token END`

export const JOURNAL_AFTER_TAKEOVER =
  `CASE WHEN ${WAS_TAKEN_OVER} THEN k.journal ELSE '${LABEL}' || k.token || chr(10) || k.journal END`

/** The journal in the key's row, followed by the lines in the steps table. */
export function wholeJournal ({ steps }: Names): string {
  return `CASE WHEN ${WAS_TAKEN_OVER} THEN substr(k.journal, strpos(k.journal, chr(10)) + 1) ELSE k.journal END || (
    SELECT coalesce(string_agg(s.line, '' ORDER BY s.position), '') FROM ${steps} s
    WHERE s.id = k.id AND s.first_token = ${FIRST_TOKEN}
  )`
}

/** When the lease ends. A renewal in the leases table counts until the key's row gets another lease or owner. */
export function leaseEnd ({ leases }: Names): string {
  return `greatest(k.lease_until, (
    SELECT max(l.lease_until) FROM ${leases} l WHERE l.id = k.id AND l.token = k.token AND l.extends = k.lease_until
  ))`
}
