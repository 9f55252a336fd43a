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
  IF installed > 2 THEN
    RAISE EXCEPTION 'its schema is at version %, and this release knows only version 2', installed;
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

  IF installed < 2 THEN
    -- While ALTER TABLE waits behind a long reader, such as a backup, it blocks every payment. So it gives up early.
    SET LOCAL lock_timeout = '2s';
    ALTER TABLE payments ADD COLUMN reference text;
    -- The index is partial, so a payment without a reference writes nothing to it.
    CREATE INDEX payments_reference ON payments (account, reference, created_at, id) WHERE reference IS NOT NULL;

    INSERT INTO payments_migrations (version) VALUES (2);
  END IF;
END $migration$;

-- Idempotency keys, for the Postgres store

DO $migration$
DECLARE
  installed integer;
  home regnamespace;
  privilege text;
  grantee text;
BEGIN
  PERFORM pg_advisory_xact_lock(hashtext('fastify-idempotency-key'));
  installed := coalesce((SELECT CASE WHEN oldest IS NULL THEN -1 ELSE greatest(oldest, newest) END FROM (
      SELECT substring(obj_description(k.oid, 'pg_class') FROM '^fastify-idempotency-key schema ([0-9]+)$')::integer AS oldest,
        substring(obj_description(s.oid, 'pg_class') FROM '^fastify-idempotency-key schema ([0-9]+)$')::integer AS newest
      FROM pg_class k LEFT JOIN pg_class s ON s.relnamespace = k.relnamespace AND s.relname = 'idempotency_keys_steps'
      WHERE k.oid = to_regclass('"idempotency_keys"')
    ) versions), 0);
  IF installed < 0 THEN
    RAISE EXCEPTION 'the table "idempotency_keys" was not created by fastify-idempotency-key; choose another with the "table" option';
  ELSIF installed > 2 THEN
    RAISE EXCEPTION 'the table "idempotency_keys" has schema version %, which is newer than this plugin''s 2; upgrade the plugin', installed;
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
    -- Compressing a large value takes far longer than writing it, and each step would compress the whole journal again.
    ALTER TABLE "idempotency_keys" ALTER answer SET STORAGE EXTERNAL, ALTER journal SET STORAGE EXTERNAL;
    CREATE INDEX "idempotency_keys_reap_after" ON "idempotency_keys" (reap_after);
    CREATE INDEX "idempotency_keys_unfinished" ON "idempotency_keys" (hashtextextended(id, 0)) WHERE num_nulls(answer) = 1;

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

  -- The version is read again, because the side tables remain if someone has dropped only the key table.
  IF (SELECT CASE WHEN oldest IS NULL THEN -1 ELSE greatest(oldest, newest) END FROM (
      SELECT substring(obj_description(k.oid, 'pg_class') FROM '^fastify-idempotency-key schema ([0-9]+)$')::integer AS oldest,
        substring(obj_description(s.oid, 'pg_class') FROM '^fastify-idempotency-key schema ([0-9]+)$')::integer AS newest
      FROM pg_class k LEFT JOIN pg_class s ON s.relnamespace = k.relnamespace AND s.relname = 'idempotency_keys_steps'
      WHERE k.oid = to_regclass('"idempotency_keys"')
    ) versions) < 2 THEN
    SELECT relnamespace INTO home FROM pg_class WHERE oid = to_regclass('"idempotency_keys"');
    EXECUTE format($objects$
    CREATE TABLE %1$s."idempotency_keys_steps" (
      position bigint GENERATED ALWAYS AS IDENTITY,
      id text COLLATE "C",
      first_token text NOT NULL,
      token text NOT NULL,
      -- A hash of the step's name. With an empty token, the row says that the step is recorded.
      step bytea,
      line text NOT NULL,
      PRIMARY KEY (id, position),
      UNIQUE (id, first_token, token, step)
    );
    ALTER TABLE %1$s."idempotency_keys_steps" ALTER line SET STORAGE EXTERNAL;
    CREATE TABLE %1$s."idempotency_keys_leases" (
      -- The lease in the key's row when this renewal was made.
      extends timestamptz NOT NULL,
      lease_until timestamptz,
      id text COLLATE "C",
      token text,
      PRIMARY KEY (id, token, lease_until)
    );
    CREATE TABLE %1$s."idempotency_keys_resumes" (
      due_at timestamptz NOT NULL,
      route text COLLATE "C",
      id text COLLATE "C",
      token text NOT NULL,
      PRIMARY KEY (id, route)
    );
    CREATE INDEX ON %1$s."idempotency_keys_resumes" (route, due_at);

    CREATE FUNCTION %1$s."idempotency_keys_confirm" (call_id text, call_token text, call_step bytea, OUT first text, OUT lines text)
    LANGUAGE plpgsql AS $function$
    DECLARE
      keys oid;
      hint text;
    BEGIN
      SELECT CASE WHEN starts_with(k.journal, 'first-token ') THEN substr(split_part(k.journal, chr(10), 1), 13) ELSE k.token END,
        k.journal, k.tableoid INTO first, lines, keys FROM %1$s."idempotency_keys" k
      WHERE k.id = call_id AND k.token = call_token AND k.answer IS NULL AND k.expires_at > clock_timestamp() FOR KEY SHARE;
      IF NOT FOUND THEN
        RAISE EXCEPTION USING ERRCODE = 'IK002', MESSAGE = 'cannot record the step: this attempt no longer '
        || 'owns its idempotency key, or the transaction is not in the database of the idempotency store';
      END IF;
      -- A condition with a subquery costs far more than one without, so it is tested only when needed.
      IF NOT has_table_privilege(session_user, keys, 'UPDATE') THEN
        PERFORM FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER') AND has_table_privilege(oid, keys, 'UPDATE');
        IF NOT FOUND THEN
          RAISE insufficient_privilege
          USING MESSAGE = 'cannot record the step: the role ' || session_user || ' needs UPDATE on ' || keys::regclass;
        END IF;
      END IF;
      INSERT INTO %1$s."idempotency_keys_steps" (id, first_token, token, step, line) VALUES (call_id, first, '', call_step, '');
    EXCEPTION
      WHEN unique_violation THEN
        RAISE EXCEPTION USING ERRCODE = 'IK003', MESSAGE = 'cannot record the step: it is already recorded';
      WHEN serialization_failure THEN
        -- A conflict among the app's own transactions comes with a hint to retry. A deleted row does not.
        GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
        IF hint <> '' THEN RAISE; END IF;
        RAISE EXCEPTION USING ERRCODE = 'IK002', MESSAGE = 'cannot record the step: this attempt no longer '
        || 'owns its idempotency key, or the transaction is not in the database of the idempotency store';
    END
    $function$;

    CREATE FUNCTION %1$s."idempotency_keys_record" (call_id text, call_token text, call_line text, call_step bytea) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $function$
    DECLARE
      first text;
      lines text;
    BEGIN
      -- This trial reports a refusal early. Rolling it back frees its locks.
      BEGIN
        SELECT * INTO first, lines FROM %1$s."idempotency_keys_confirm"(call_id, call_token, call_step);
        RAISE SQLSTATE 'IK005';
      EXCEPTION WHEN SQLSTATE 'IK005' THEN
      END;
      IF lines <> '' THEN
        IF call_step IN (
          SELECT sha256(convert_to(line_start[1], 'UTF8')) AS step
    FROM regexp_matches(lines, E'^[{]"step":"(?:[^"\\\\]|\\\\.)*"', 'gn') line_start
        ) THEN RAISE unique_violation; END IF;
      END IF;
      INSERT INTO %1$s."idempotency_keys_steps" (id, first_token, token, step, line) VALUES (call_id, first, call_token, call_step, call_line);
      PERFORM set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)
  || set_config('client_min_messages', 'warning', true);
    EXCEPTION WHEN unique_violation THEN
      RAISE EXCEPTION USING ERRCODE = 'IK003', MESSAGE = 'cannot record the step: it is already recorded';
    END
    $function$;

    CREATE FUNCTION %1$s."idempotency_keys_on_commit" () RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $function$
    BEGIN
      PERFORM %1$s."idempotency_keys_confirm"(NEW.id, NEW.token, NEW.step);
      RETURN NULL;
    END
    $function$;
    REVOKE ALL ON FUNCTION %1$s."idempotency_keys_confirm", %1$s."idempotency_keys_on_commit" FROM PUBLIC;

    CREATE CONSTRAINT TRIGGER confirm_step AFTER INSERT ON %1$s."idempotency_keys_steps" DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.step IS NOT NULL AND NEW.token <> '') EXECUTE FUNCTION %1$s."idempotency_keys_on_commit"();
    COMMENT ON TABLE %1$s."idempotency_keys_steps" IS 'fastify-idempotency-key schema 2';
    $objects$, home);

    -- Every role keeps working, because it gets the rights that it has on the key table.
    FOR privilege, grantee IN
      SELECT acl.privilege_type, CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END
      FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) acl WHERE oid = to_regclass('"idempotency_keys"')
        AND acl.privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
    LOOP
      EXECUTE format('GRANT %2$s ON %1$s."idempotency_keys_steps", %1$s."idempotency_keys_leases", %1$s."idempotency_keys_resumes" TO %3$s', home, privilege, grantee);
      IF privilege = 'UPDATE' THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION %1$s."idempotency_keys_record"(text, text, text, bytea) TO %2$s', home, grantee);
      END IF;
    END LOOP;
    -- The functions run as their owner, who must not be an administrator that the app's role could make run its code.
    EXECUTE format('ALTER TABLE %1$s."idempotency_keys_steps" OWNER TO %2$s; ALTER TABLE %1$s."idempotency_keys_leases" OWNER TO %2$s;
      ALTER TABLE %1$s."idempotency_keys_resumes" OWNER TO %2$s;
      ALTER FUNCTION %1$s."idempotency_keys_record" OWNER TO %2$s; ALTER FUNCTION %1$s."idempotency_keys_confirm" OWNER TO %2$s;
      ALTER FUNCTION %1$s."idempotency_keys_on_commit" OWNER TO %2$s',
      home, (SELECT relowner::regrole FROM pg_class WHERE oid = to_regclass('"idempotency_keys"')));
  END IF;
END
$migration$;
