// The store's SQL lives in functions. Their plans are cached by the server, as a named statement's would
// be, yet they work behind any pooler, and they carry their own settings.
import type { Names } from './names.js'

export const FENCED = 'IK001'

// A plan made while the table is empty must still use the index when it is not.
const INDEXED_PLANS = 'SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off'

const CALLS = `unnest(kinds, ids, tokens, details, lease_ms, ttl_ms, starts, lengths)
          WITH ORDINALITY AS call (kind, id, token, detail, lease_ms, ttl_ms, start, length, n)`

const MAY_WRITE = `k.id = call.id AND CASE call.kind
          WHEN 'purge' THEN k.expires_at <= moment
          WHEN 'complete' THEN k.expires_at > moment AND k.token = call.token
          ELSE k.expires_at > moment AND k.answer IS NULL AND (k.token = call.token
            OR call.kind = 'takeOver' AND k.token = call.detail AND k.lease_until <= moment)
        END`

/**
 * Runs a batch of calls, given as parallel arrays. It returns a row only where there is something to say:
 * no row means that a write was made, a claim created its record, or a read found none. Locked rows are
 * skipped and reported as busy, so that they hold nobody up.
 */
function batchFunction ({ batch, table }: Names): string {
  return `CREATE OR REPLACE FUNCTION ${batch} (
      kinds text[], ids text[], tokens text[], details text[], lease_ms bigint[], ttl_ms bigint[],
      starts integer[], lengths integer[], answers bytea
    ) RETURNS TABLE (call_number bigint, state text, record_fingerprint text, record_token text, content text)
    LANGUAGE plpgsql
    ${INDEXED_PLANS}
    SET enable_hashjoin = off SET enable_mergejoin = off SET lock_timeout = '100ms'
    AS $function$
    DECLARE
      moment CONSTANT timestamptz := clock_timestamp();
      ms CONSTANT interval := '1 millisecond';
      writes CONSTANT integer := cardinality(array_remove(array_remove(kinds, 'claim'), 'read'));
      written bigint[];
    BEGIN
      IF writes > 0 THEN
        WITH locked AS MATERIALIZED (
          SELECT call.*, owned.ctid AS place
          FROM ${CALLS},
          LATERAL (SELECT k.ctid FROM ${table} k WHERE ${MAY_WRITE} FOR UPDATE SKIP LOCKED) owned
          WHERE call.kind NOT IN ('claim', 'read')
        ), updated AS (
          UPDATE ${table} k SET
            token = w.token,
            lease_until = CASE w.kind WHEN 'append' THEN k.lease_until ELSE moment + w.lease_ms * ms END,
            expires_at = CASE w.kind WHEN 'append' THEN k.expires_at ELSE moment + (w.lease_ms + w.ttl_ms) * ms END,
            journal = CASE w.kind WHEN 'append' THEN k.journal || w.detail WHEN 'complete' THEN '' ELSE k.journal END,
            answer = CASE w.kind WHEN 'complete' THEN coalesce(k.answer, substr(answers, w.start, w.length)) END
          FROM locked w WHERE k.ctid = w.place AND w.kind NOT IN ('release', 'purge')
          RETURNING w.n
        ), deleted AS (
          DELETE FROM ${table} k USING locked w WHERE k.ctid = w.place AND w.kind IN ('release', 'purge')
          RETURNING w.n
        )
        SELECT ARRAY(SELECT n FROM updated UNION ALL SELECT n FROM deleted) INTO written;

        IF cardinality(written) < writes THEN
          RETURN QUERY
          SELECT call.n, coalesce((SELECT 'busy' FROM ${table} k WHERE ${MAY_WRITE}), 'refused'), '', '', ''
          FROM ${CALLS}
          WHERE call.kind NOT IN ('claim', 'read') AND call.n <> ALL (written);
        END IF;
      END IF;

      IF writes < cardinality(kinds) THEN
        RETURN QUERY
        WITH looked_up AS MATERIALIZED (
          SELECT call.kind, call.id, call.token, call.detail, call.lease_ms, call.ttl_ms, call.n,
            k.fingerprint, k.token AS owner, k.lease_until, k.expires_at, k.journal, k.answer
          FROM ${CALLS}
          LEFT JOIN LATERAL (SELECT * FROM ${table} k WHERE k.id = call.id LIMIT 1) k ON true
          WHERE call.kind IN ('claim', 'read')
        ), created AS (
          -- In key order, so that two batches cannot deadlock.
          INSERT INTO ${table} AS k (id, token, fingerprint, lease_until, expires_at, reap_after)
          SELECT c.id, c.token, c.detail, moment + c.lease_ms * ms, moment + (c.lease_ms + c.ttl_ms) * ms, moment + c.ttl_ms * ms
          FROM looked_up c WHERE c.kind = 'claim' AND c.owner IS NULL ORDER BY c.id COLLATE "C"
          ON CONFLICT (id) DO NOTHING
          RETURNING k.id, k.token
        )
        SELECT c.n,
          CASE
            WHEN c.owner IS NULL THEN 'busy'
            WHEN c.expires_at <= moment THEN 'expired'
            WHEN c.answer IS NOT NULL THEN 'finished'
            WHEN c.lease_until <= moment THEN 'lapsed'
            ELSE 'running'
          END,
          c.fingerprint, c.owner, coalesce(encode(c.answer, 'hex'), c.journal)
        FROM looked_up c
        WHERE c.owner IS NOT NULL OR c.kind = 'claim' AND (c.id, c.token) NOT IN (SELECT id, token FROM created);
      END IF;
    END
    $function$;`
}

/** Stores an answer inside the handler's transaction, or fails it, so that the COMMIT sent along cannot run. */
function commitFunction ({ commit, table }: Names): string {
  return `CREATE OR REPLACE FUNCTION ${commit} (call_id text, call_token text, ttl_ms bigint, call_answer bytea) RETURNS void
    LANGUAGE plpgsql
    ${INDEXED_PLANS}
    AS $function$
    BEGIN
      UPDATE ${table} SET answer = call_answer, journal = '', expires_at = clock_timestamp() + ttl_ms * interval '1 millisecond'
      WHERE id = call_id AND token = call_token AND answer IS NULL AND expires_at > clock_timestamp();
      IF NOT FOUND THEN
        RAISE EXCEPTION 'this attempt no longer owns its idempotency key' USING ERRCODE = '${FENCED}';
      END IF;
    END
    $function$;`
}

function reapFunction ({ reap, table }: Names): string {
  return `CREATE OR REPLACE FUNCTION ${reap} (max_rows integer) RETURNS integer
    LANGUAGE plpgsql
    ${INDEXED_PLANS}
    AS $function$
    DECLARE
      reaped integer;
    BEGIN
      DELETE FROM ${table} WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM ${table} WHERE reap_after <= now() AND expires_at <= now()
        ORDER BY reap_after LIMIT max_rows FOR UPDATE SKIP LOCKED
      ));
      GET DIAGNOSTICS reaped = ROW_COUNT;
      RETURN reaped;
    END
    $function$;`
}

export function functionsSql (names: Names): string {
  return [batchFunction(names), commitFunction(names), reapFunction(names)].join('\n\n    ')
}
