// Records a step inside the app's own transaction.
//
// The statement inserts the step's line into the steps table. A deferred trigger then confirms the step during COMMIT:
// it locks the key's row, checks the owner, and inserts a row with an empty token that can exist once for each step.
// Until COMMIT the transaction holds no lock that another attempt needs, so a frozen owner cannot delay a takeover.
//
// The lock is FOR KEY SHARE, which ignores a renewal and conflicts with a DELETE at every isolation level. That is why
// a takeover deletes the key's row and inserts it again. Nothing here reads the steps table, because at SERIALIZABLE
// that would make unrelated steps fail each other.
import { hash } from 'node:crypto'
import type { StepWrite } from '../../core/store.js'
import { DURABLE_COMMIT } from './durability.js'
import { type Names, namesIn } from './names.js'
import { FIRST_TOKEN } from './side-tables.js'

/** Where the key table is, as the catalog names it. */
export interface Location {
  database: string
  schema: string
}

export const RECORD_PARAMETERS = 'text, text, text, bytea'

/** A query for the hash of each step that has a line in `journal`, as `recordStatement` computes it. */
export function stepHashesSql (journal: string): string {
  return String.raw`SELECT sha256(convert_to(line_start[1], 'UTF8')) AS step
    FROM regexp_matches(${journal}, E'^[{]"step":"(?:[^"\\\\]|\\\\.)*"', 'gn') line_start`
}

const NOT_OWNER = `RAISE EXCEPTION USING ERRCODE = 'IK002', MESSAGE = 'cannot record the step: this attempt no longer '
        || 'owns its idempotency key, or the transaction is not in the database of the idempotency store'`
const ALREADY_RECORDED =
  "RAISE EXCEPTION USING ERRCODE = 'IK003', MESSAGE = 'cannot record the step: it is already recorded'"
const OTHER_DATABASE = `RAISE EXCEPTION USING ERRCODE = 'IK004',
  MESSAGE = 'cannot record the step, because the transaction is not in the database of the idempotency store'`

/**
 * The functions and the trigger, for names that are qualified. The two entry points run as their owner, so that a
 * transaction under `SET LOCAL ROLE` needs no grant on the tables. The role that logged in must be able to update the
 * key table, or a role that may only read tokens could forge a step.
 */
export function recordFunctionsSql ({ table, steps, record, confirm, onCommit }: Names): string {
  const asOwner = 'SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off'
  return `CREATE FUNCTION ${confirm} (call_id text, call_token text, call_step bytea, OUT first text, OUT lines text)
    LANGUAGE plpgsql AS $function$
    DECLARE
      keys oid;
      hint text;
    BEGIN
      SELECT ${FIRST_TOKEN},
        k.journal, k.tableoid INTO first, lines, keys FROM ${table} k
      WHERE k.id = call_id AND k.token = call_token AND k.answer IS NULL AND k.expires_at > clock_timestamp() FOR KEY SHARE;
      IF NOT FOUND THEN
        ${NOT_OWNER};
      END IF;
      -- A condition with a subquery costs far more than one without, so it is tested only when needed.
      IF NOT has_table_privilege(session_user, keys, 'UPDATE') THEN
        PERFORM FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER') AND has_table_privilege(oid, keys, 'UPDATE');
        IF NOT FOUND THEN
          RAISE insufficient_privilege
          USING MESSAGE = 'cannot record the step: the role ' || session_user || ' needs UPDATE on ' || keys::regclass;
        END IF;
      END IF;
      INSERT INTO ${steps} (id, first_token, token, step, line) VALUES (call_id, first, '', call_step, '');
    EXCEPTION
      WHEN unique_violation THEN
        ${ALREADY_RECORDED};
      WHEN serialization_failure THEN
        -- A conflict among the app's own transactions comes with a hint to retry. A deleted row does not.
        GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
        IF hint <> '' THEN RAISE; END IF;
        ${NOT_OWNER};
    END
    $function$;

    CREATE FUNCTION ${record} (call_id text, call_token text, call_line text, call_step bytea) RETURNS void
    LANGUAGE plpgsql ${asOwner} AS $function$
    DECLARE
      first text;
      lines text;
    BEGIN
      -- This trial reports a refusal early. Rolling it back frees its locks.
      BEGIN
        SELECT * INTO first, lines FROM ${confirm}(call_id, call_token, call_step);
        RAISE SQLSTATE 'IK005';
      EXCEPTION WHEN SQLSTATE 'IK005' THEN
      END;
      IF lines <> '' THEN
        IF call_step IN (
          ${stepHashesSql('lines')}
        ) THEN RAISE unique_violation; END IF;
      END IF;
      INSERT INTO ${steps} (id, first_token, token, step, line) VALUES (call_id, first, call_token, call_step, call_line);
      PERFORM ${DURABLE_COMMIT};
    EXCEPTION WHEN unique_violation THEN
      ${ALREADY_RECORDED};
    END
    $function$;

    CREATE FUNCTION ${onCommit} () RETURNS trigger
    LANGUAGE plpgsql ${asOwner} AS $function$
    BEGIN
      PERFORM ${confirm}(NEW.id, NEW.token, NEW.step);
      RETURN NULL;
    END
    $function$;
    REVOKE ALL ON FUNCTION ${confirm}, ${onCommit} FROM PUBLIC;

    CREATE CONSTRAINT TRIGGER confirm_step AFTER INSERT ON ${steps} DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.step IS NOT NULL AND NEW.token <> '') EXECUTE FUNCTION ${onCommit}();`
}

/**
 * Query builders rewrite `?`, `$1` and `:name` even inside quotes, and Prisma cannot read a `void` column. So the
 * statement has none of those characters, carries its data in hexadecimal, and returns no rows.
 */
export function recordStatement ({ bareTable }: Names, location: Location, { id, token, step, text }: StepWrite): string {
  // A journal line starts with its step's name.
  const lineStart = JSON.stringify({ step }).slice(0, -1)
  const values = [...[id, token, text].map(hexText), `decode('${hash('sha256', lineStart)}', 'hex')`]
  const body = `BEGIN
    IF current_database() <> ${hexText(location.database)} THEN RAISE undefined_function; END IF;
    PERFORM ${namesIn(plainIdentifier(location.schema), bareTable).record}(${values.join(', ')});
  EXCEPTION WHEN undefined_function OR invalid_schema_name THEN ${OTHER_DATABASE};
  END`
  return `DO '${body.replaceAll("'", "''")}'`
}

function hexText (text: string): string {
  return `convert_from(decode('${Buffer.from(text).toString('hex')}', 'hex'), 'UTF8')`
}

/** A schema on the search path may have any name, so unusual characters are written as Unicode escapes. */
function plainIdentifier (name: string): string {
  const escaped = name.replace(/[^\w-]/gu, character => `!+${character.codePointAt(0)!.toString(16).padStart(6, '0')}`)
  return escaped === name ? `"${name}"` : `U&"${escaped}" UESCAPE '!'`
}
