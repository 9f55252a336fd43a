-- The migrations that the service runs at start-up. Safe to apply again, and to an older schema.
-- Apply:      psql "$DATABASE_URL" -v ON_ERROR_STOP=1 --single-transaction -f schema.sql
-- Regenerate: npx tsx deploy/schema.ts

-- Payments and refunds

DO $migration$
DECLARE
  installed integer;
BEGIN
  PERFORM pg_advisory_xact_lock(hashtext('payments_migrations'));
  IF to_regclass('payments_migrations') IS NULL THEN
    CREATE TABLE payments_migrations (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
  END IF;
  SELECT coalesce(max(version), 0) INTO installed FROM payments_migrations;
  IF installed > 1 THEN
    RAISE EXCEPTION 'its schema is at version %, and this release knows only version 1', installed;
  END IF;

  IF installed < 1 THEN
    CREATE TABLE payments (
      id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
      account text NOT NULL,
      amount numeric NOT NULL CONSTRAINT payments_amount_positive CHECK (amount > 0),
      currency text NOT NULL,
      recipient text NOT NULL,
      status text NOT NULL DEFAULT 'succeeded',
      refunded numeric NOT NULL DEFAULT 0,
      created_at timestamptz NOT NULL DEFAULT now(),
      CONSTRAINT payments_refunds_within_amount CHECK (refunded BETWEEN 0 AND amount)
    );
    CREATE INDEX payments_page ON payments (account, created_at, id);

    CREATE TABLE refunds (
      id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
      payment_id uuid NOT NULL REFERENCES payments,
      amount numeric NOT NULL CONSTRAINT refunds_amount_positive CHECK (amount > 0),
      created_at timestamptz NOT NULL DEFAULT now()
    );
    CREATE INDEX refunds_page ON refunds (payment_id, created_at, id);

    -- Racing refunds queue on the payment's row, and its CHECK refuses the one that goes too far.
    CREATE FUNCTION total_refunds() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
      IF TG_OP <> 'INSERT' THEN
        UPDATE payments SET refunded = refunded - OLD.amount WHERE id = OLD.payment_id;
      END IF;
      IF TG_OP <> 'DELETE' THEN
        UPDATE payments SET refunded = refunded + NEW.amount WHERE id = NEW.payment_id;
      END IF;
      RETURN NULL;
    END $$;
    CREATE TRIGGER total_refunds AFTER INSERT OR UPDATE OR DELETE ON refunds
      FOR EACH ROW EXECUTE FUNCTION total_refunds();

    -- With the Redis store: the payment or refund that each key last made.
    CREATE TABLE operations (
      account text NOT NULL,
      idempotency_key text NOT NULL,
      operation_id text NOT NULL,
      row_id uuid NOT NULL,
      expires_at timestamptz NOT NULL,
      PRIMARY KEY (account, idempotency_key)
    );

    INSERT INTO payments_migrations (version) VALUES (1);
  END IF;
END $migration$;

-- Idempotency keys, for the Postgres store

DO $migration$
DECLARE
  installed integer;
BEGIN
  PERFORM pg_advisory_xact_lock(hashtext('fastify-idempotency-key'));
  installed := coalesce((SELECT coalesce(substring(obj_description(oid, 'pg_class') FROM '^fastify-idempotency-key schema ([0-9]+)$')::integer, -1)
    FROM pg_class WHERE oid = to_regclass('"idempotency_keys"')), 0);
  IF installed < 0 THEN
    RAISE EXCEPTION 'the table "idempotency_keys" was not created by fastify-idempotency-key; choose another with the "table" option';
  ELSIF installed > 1 THEN
    RAISE EXCEPTION 'the table "idempotency_keys" has schema version %, which is newer than this plugin''s 1; upgrade the plugin', installed;
  END IF;

  IF installed < 1 THEN
    CREATE TABLE "idempotency_keys" (
      lease_until timestamptz NOT NULL,
      expires_at timestamptz NOT NULL,
      -- Set once, to the earliest possible expiry. Indexing it instead of expires_at keeps updates out of the indexes.
      reap_after timestamptz NOT NULL,
      id text COLLATE "C" CONSTRAINT "idempotency_keys_pkey" PRIMARY KEY,
      token text NOT NULL,
      fingerprint text NOT NULL,
      journal text NOT NULL DEFAULT '',
      answer bytea
    ) WITH (fillfactor = 50);
    CREATE INDEX "idempotency_keys_reap_after" ON "idempotency_keys" (reap_after);
  END IF;

  IF installed < 1 THEN
    CREATE OR REPLACE FUNCTION "idempotency_keys_batch" (
      kinds text[], ids text[], tokens text[], details text[], lease_ms bigint[], ttl_ms bigint[],
      starts integer[], lengths integer[], answers bytea
    ) RETURNS TABLE (call_number bigint, state text, record_fingerprint text, record_token text, content text)
    LANGUAGE plpgsql
    SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off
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
          FROM unnest(kinds, ids, tokens, details, lease_ms, ttl_ms, starts, lengths)
          WITH ORDINALITY AS call (kind, id, token, detail, lease_ms, ttl_ms, start, length, n),
          LATERAL (SELECT k.ctid FROM "idempotency_keys" k WHERE k.id = call.id AND CASE call.kind
          WHEN 'purge' THEN k.expires_at <= moment
          WHEN 'complete' THEN k.expires_at > moment AND k.token = call.token
          ELSE k.expires_at > moment AND k.answer IS NULL AND (k.token = call.token
            OR call.kind = 'takeOver' AND k.token = call.detail AND k.lease_until <= moment)
        END FOR UPDATE SKIP LOCKED) owned
          WHERE call.kind NOT IN ('claim', 'read')
        ), updated AS (
          UPDATE "idempotency_keys" k SET
            token = w.token,
            lease_until = CASE w.kind WHEN 'append' THEN k.lease_until ELSE moment + w.lease_ms * ms END,
            expires_at = CASE w.kind WHEN 'append' THEN k.expires_at ELSE moment + (w.lease_ms + w.ttl_ms) * ms END,
            journal = CASE w.kind WHEN 'append' THEN k.journal || w.detail WHEN 'complete' THEN '' ELSE k.journal END,
            answer = CASE w.kind WHEN 'complete' THEN coalesce(k.answer, substr(answers, w.start, w.length)) END
          FROM locked w WHERE k.ctid = w.place AND w.kind NOT IN ('release', 'purge')
          RETURNING w.n
        ), deleted AS (
          DELETE FROM "idempotency_keys" k USING locked w WHERE k.ctid = w.place AND w.kind IN ('release', 'purge')
          RETURNING w.n
        )
        SELECT ARRAY(SELECT n FROM updated UNION ALL SELECT n FROM deleted) INTO written;

        IF cardinality(written) < writes THEN
          RETURN QUERY
          SELECT call.n, coalesce((SELECT 'busy' FROM "idempotency_keys" k WHERE k.id = call.id AND CASE call.kind
          WHEN 'purge' THEN k.expires_at <= moment
          WHEN 'complete' THEN k.expires_at > moment AND k.token = call.token
          ELSE k.expires_at > moment AND k.answer IS NULL AND (k.token = call.token
            OR call.kind = 'takeOver' AND k.token = call.detail AND k.lease_until <= moment)
        END), 'refused'), '', '', ''
          FROM unnest(kinds, ids, tokens, details, lease_ms, ttl_ms, starts, lengths)
          WITH ORDINALITY AS call (kind, id, token, detail, lease_ms, ttl_ms, start, length, n)
          WHERE call.kind NOT IN ('claim', 'read') AND call.n <> ALL (written);
        END IF;
      END IF;

      IF writes < cardinality(kinds) THEN
        RETURN QUERY
        WITH looked_up AS MATERIALIZED (
          SELECT call.kind, call.id, call.token, call.detail, call.lease_ms, call.ttl_ms, call.n,
            k.fingerprint, k.token AS owner, k.lease_until, k.expires_at, k.journal, k.answer
          FROM unnest(kinds, ids, tokens, details, lease_ms, ttl_ms, starts, lengths)
          WITH ORDINALITY AS call (kind, id, token, detail, lease_ms, ttl_ms, start, length, n)
          LEFT JOIN LATERAL (SELECT * FROM "idempotency_keys" k WHERE k.id = call.id LIMIT 1) k ON true
          WHERE call.kind IN ('claim', 'read')
        ), created AS (
          -- In key order, so that two batches cannot deadlock.
          INSERT INTO "idempotency_keys" AS k (id, token, fingerprint, lease_until, expires_at, reap_after)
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
    $function$;

    CREATE OR REPLACE FUNCTION "idempotency_keys_commit" (call_id text, call_token text, ttl_ms bigint, call_answer bytea) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off
    AS $function$
    BEGIN
      UPDATE "idempotency_keys" SET answer = call_answer, journal = '', expires_at = clock_timestamp() + ttl_ms * interval '1 millisecond'
      WHERE id = call_id AND token = call_token AND answer IS NULL AND expires_at > clock_timestamp();
      IF NOT FOUND THEN
        RAISE EXCEPTION 'this attempt no longer owns its idempotency key' USING ERRCODE = 'IK001';
      END IF;
    END
    $function$;

    CREATE OR REPLACE FUNCTION "idempotency_keys_reap" (max_rows integer) RETURNS integer
    LANGUAGE plpgsql
    SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off
    AS $function$
    DECLARE
      reaped integer;
    BEGIN
      DELETE FROM "idempotency_keys" WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM "idempotency_keys" WHERE reap_after <= now() AND expires_at <= now()
        ORDER BY reap_after LIMIT max_rows FOR UPDATE SKIP LOCKED
      ));
      GET DIAGNOSTICS reaped = ROW_COUNT;
      RETURN reaped;
    END
    $function$;

    COMMENT ON TABLE "idempotency_keys" IS 'fastify-idempotency-key schema 1';
  END IF;
END
$migration$;
