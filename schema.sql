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
    -- Compressing a large answer takes far longer than writing it.
    ALTER TABLE "idempotency_keys" ALTER answer SET STORAGE EXTERNAL;
    CREATE INDEX "idempotency_keys_reap_after" ON "idempotency_keys" (reap_after);
  END IF;

  IF installed < 1 THEN
    -- Stores an answer in a handler's transaction, or fails it, so that the COMMIT sent along cannot run.
    CREATE OR REPLACE FUNCTION "idempotency_keys_commit" (call_id text, call_token text, ttl_ms float8, call_answer bytea) RETURNS void
    LANGUAGE plpgsql SET enable_seqscan = off AS $function$
    BEGIN
      UPDATE "idempotency_keys" SET answer = call_answer, journal = '', expires_at = statement_timestamp() + ttl_ms * interval '1 millisecond'
      WHERE id = call_id AND token = call_token AND answer IS NULL AND expires_at > statement_timestamp();
      IF NOT FOUND THEN
        RAISE EXCEPTION 'this attempt no longer owns its idempotency key' USING ERRCODE = 'IK001';
      END IF;
    END
    $function$;

    COMMENT ON TABLE "idempotency_keys" IS 'fastify-idempotency-key schema 1';
  END IF;
END
$migration$;
