/** Version n of the schema is the first n entries. Add new ones at the end, and never change a released one. */
const migrations = [`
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
    );`, `
    -- While ALTER TABLE waits behind a long reader, such as a backup, it blocks every payment. So it gives up early.
    SET LOCAL lock_timeout = '2s';
    ALTER TABLE payments ADD COLUMN reference text;
    -- The index is partial, so a payment without a reference writes nothing to it.
    CREATE INDEX payments_reference ON payments (account, reference, created_at, id) WHERE reference IS NOT NULL;`
]

/**
 * This is one statement, so a migration is applied whole or not at all. Instances that start together take turns at
 * the advisory lock. On a current schema it changes nothing, so the service's role needs no right to change the schema.
 */
export const migrationSql = `DO $migration$
DECLARE
  installed integer;
BEGIN
  PERFORM pg_advisory_xact_lock(hashtext('payments_migrations'));
  IF to_regclass('payments_migrations') IS NULL THEN
    CREATE TABLE payments_migrations (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
  END IF;
  SELECT coalesce(max(version), 0) INTO installed FROM payments_migrations;
  IF installed > ${migrations.length} THEN
    RAISE EXCEPTION 'its schema is at version %, and this release knows only version ${migrations.length}', installed;
  END IF;
${migrations.map((sql, index) => `
  IF installed < ${index + 1} THEN${sql}

    INSERT INTO payments_migrations (version) VALUES (${index + 1});
  END IF;
`).join('')}END $migration$;
`
