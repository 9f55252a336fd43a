import { aBoolean, checkOptions } from '../../core/check-options.js'
import { checkSchemaGrant } from './grants.js'
import { DEFAULT_TABLE, NAME_RULES, type Names, namesIn, namesOf, type PostgresNameOptions } from './names.js'
import type { PostgresPool } from './pool.js'
import { ignore } from './pooled-client.js'
import { type Location, RECORD_PARAMETERS, recordFunctionsSql } from './record-step.js'
import { resumeTableSql } from './resume-queue.js'
import { Sessions, StatementError } from './sessions.js'
import { createIndexSql } from './unfinished-index.js'

/** The SQLSTATE with which the commit function refuses a former owner. */
export const FENCED = 'IK001'

/**
 * Any change to the tables or functions raises this. It is kept in the steps table's comment. The key table's comment
 * names the oldest schema whose code can still use that table, so that a deploy can be rolled back.
 */
const SCHEMA_VERSION = 2
const OLDEST_COMPATIBLE_VERSION = 1
const VERSION_LABEL = 'fastify-idempotency-key schema '
// An instance may have to wait for another's migration, so `timeoutMs` would be too short.
const MIGRATION_TIMEOUT_MS = 60_000
const INSUFFICIENT_PRIVILEGE = '42501'

export interface PostgresMigrationOptions extends PostgresNameOptions {
  /** Give a new table the index of unfinished keys. It is not added to an existing table, as that would block writes. */
  indexUnfinished?: boolean
}

/** The statement that creates or upgrades the store's table. It can run any number of times, from many sessions at once. */
export function postgresMigrationSql (options: PostgresMigrationOptions = {}): string {
  const checked = checkOptions('postgresMigrationSql options', options, { ...NAME_RULES, indexUnfinished: aBoolean })
  return migrationSql(namesOf(checked), checked.indexUnfinished)
}

// The query returns no row if there is no key table, and -1 if the plugin did not create that table.
function versionSql ({ table, bareTable }: Names): string {
  const versionOf = (alias: string): string =>
    `substring(obj_description(${alias}.oid, 'pg_class') FROM '^${VERSION_LABEL}([0-9]+)$')::integer`
  return `SELECT CASE WHEN oldest IS NULL THEN -1 ELSE greatest(oldest, newest) END FROM (
      SELECT ${versionOf('k')} AS oldest,
        ${versionOf('s')} AS newest
      FROM pg_class k LEFT JOIN pg_class s ON s.relnamespace = k.relnamespace AND s.relname = '${bareTable}_steps'
      WHERE k.oid = to_regclass('${table}')
    ) versions`
}

// Schema 2 only adds objects beside the key table, and takes no lock on it. side-tables.ts and resume-queue.ts say
// what they are for.
function sideTablesSql (names: Names): string {
  return `CREATE TABLE ${names.steps} (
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
    ALTER TABLE ${names.steps} ALTER line SET STORAGE EXTERNAL;
    CREATE TABLE ${names.leases} (
      -- The lease in the key's row when this renewal was made.
      extends timestamptz NOT NULL,
      lease_until timestamptz,
      id text COLLATE "C",
      token text,
      PRIMARY KEY (id, token, lease_until)
    );
    ${resumeTableSql(names)}

    ${recordFunctionsSql(names)}
    COMMENT ON TABLE ${names.steps} IS '${VERSION_LABEL}2';`
}

function migrationSql (names: Names, indexUnfinished: boolean = false): string {
  const { schema, table } = names
  // The key table's schema is known only when the migration runs, and `format` then fills it in.
  const beside = namesIn('%1$s', names.bareTable)
  const createSchema = schema === undefined ? '' : `IF to_regnamespace('${schema}') IS NULL THEN CREATE SCHEMA ${schema}; END IF;\n    `
  const createIndex = indexUnfinished ? `\n    ${createIndexSql(names, 'CREATE INDEX')};` : ''
  return `DO $migration$
DECLARE
  installed integer;
  home regnamespace;
  privilege text;
  grantee text;
BEGIN
  PERFORM pg_advisory_xact_lock(hashtext('fastify-idempotency-key'));
  installed := coalesce((${versionSql(names)}), 0);
  IF installed < 0 THEN
    RAISE EXCEPTION 'the table ${table} was not created by fastify-idempotency-key; choose another with the "table" option';
  ELSIF installed > ${SCHEMA_VERSION} THEN
    RAISE EXCEPTION 'the table ${table} has schema version %, which is newer than this plugin''s ${SCHEMA_VERSION}; upgrade the plugin', installed;
  END IF;

  IF installed < 1 THEN
    ${createSchema}CREATE TABLE ${table} (
      lease_until timestamptz NOT NULL,
      expires_at timestamptz NOT NULL,
      -- Set once, to the earliest possible expiry. Indexing it instead of expires_at keeps updates out of the indexes.
      reap_after timestamptz NOT NULL,
      id text COLLATE "C" CONSTRAINT ${names.primaryKey} PRIMARY KEY,
      token text NOT NULL,
      fingerprint text NOT NULL,
      journal text NOT NULL DEFAULT '',
      answer bytea
    ) WITH (fillfactor = 50);
    -- Compressing a large value takes far longer than writing it, and each step would compress the whole journal again.
    ALTER TABLE ${table} ALTER answer SET STORAGE EXTERNAL, ALTER journal SET STORAGE EXTERNAL;
    CREATE INDEX ${names.reapIndex} ON ${table} (reap_after);${createIndex}

    -- Stores an answer in a handler's transaction, or fails it, so that the COMMIT sent along cannot run.
    CREATE OR REPLACE FUNCTION ${names.commit} (call_id text, call_token text, ttl_ms float8, call_answer bytea) RETURNS void
    LANGUAGE plpgsql SET enable_seqscan = off AS $function$
    BEGIN
      UPDATE ${table} SET answer = call_answer, journal = '', expires_at = statement_timestamp() + ttl_ms * interval '1 millisecond'
      WHERE id = call_id AND token = call_token AND answer IS NULL AND expires_at > statement_timestamp();
      IF NOT FOUND THEN
        RAISE EXCEPTION 'this attempt no longer owns its idempotency key' USING ERRCODE = '${FENCED}';
      END IF;
    END
    $function$;

    COMMENT ON TABLE ${table} IS '${VERSION_LABEL}${OLDEST_COMPATIBLE_VERSION}';
  END IF;

  -- The version is read again, because the side tables remain if someone has dropped only the key table.
  IF (${versionSql(names)}) < 2 THEN
    SELECT relnamespace INTO home FROM pg_class WHERE oid = to_regclass('${table}');
    EXECUTE format($objects$
    ${sideTablesSql(beside)}
    $objects$, home);

    -- Every role keeps working, because it gets the rights that it has on the key table.
    FOR privilege, grantee IN
      SELECT acl.privilege_type, CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END
      FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) acl WHERE oid = to_regclass('${table}')
        AND acl.privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
    LOOP
      EXECUTE format('GRANT %2$s ON ${beside.steps}, ${beside.leases}, ${beside.resumes} TO %3$s', home, privilege, grantee);
      IF privilege = 'UPDATE' THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION ${beside.record}(${RECORD_PARAMETERS}) TO %2$s', home, grantee);
      END IF;
    END LOOP;
    -- The functions run as their owner, who must not be an administrator that the app's role could make run its code.
    EXECUTE format('ALTER TABLE ${beside.steps} OWNER TO %2$s; ALTER TABLE ${beside.leases} OWNER TO %2$s;
      ALTER TABLE ${beside.resumes} OWNER TO %2$s;
      ALTER FUNCTION ${beside.record} OWNER TO %2$s; ALTER FUNCTION ${beside.confirm} OWNER TO %2$s;
      ALTER FUNCTION ${beside.onCommit} OWNER TO %2$s',
      home, (SELECT relowner::regrole FROM pg_class WHERE oid = to_regclass('${table}')));
  END IF;
END
$migration$;
`
}

/** Brings the table up to date, or with `migrate` off, checks that somebody has. */
export async function prepareTable (pool: PostgresPool, names: Names, migrate: boolean): Promise<void> {
  const sessions = new Sessions(pool, null, { timeoutMs: MIGRATION_TIMEOUT_MS, onError: ignore })
  try {
    await checkSchemaGrant(sessions, names)
    const [row] = await sessions.rows<[string]>({ text: versionSql(names) })
    const installed = Number(row?.[0] ?? 0)
    if (installed === SCHEMA_VERSION) return
    if (!migrate && installed >= 0 && installed < SCHEMA_VERSION) {
      throw new Error(`the table ${names.table} is missing or out of date, and "migrate" is off. ` +
        `If that is the right table, in the right database, run: ${migrateCommand(names)}`)
    }
    // For a foreign or newer table, the migration changes nothing and says why. It needs READ COMMITTED to see
    // the table that another instance created while this one waited.
    await sessions.rows({ text: `SET TRANSACTION ISOLATION LEVEL READ COMMITTED; ${migrationSql(names)}` })
  } catch (error) {
    if (!(error instanceof StatementError) || error.sqlState !== INSUFFICIENT_PRIVILEGE) throw error
    throw new Error(`${error.message}. As a role that may create tables there, run: ${migrateCommand(names)}`)
  } finally {
    sessions.close()
  }
}

/** Without the flags, the command would create the default table and leave this one as it is. */
function migrateCommand ({ bareTable, schema }: Names): string {
  const tableFlag = bareTable === DEFAULT_TABLE ? '' : ` --table=${bareTable}`
  const schemaFlag = schema === undefined ? '' : ` --schema=${schema.replaceAll('"', '')}`
  return `npx fastify-idempotency-key migrate${tableFlag}${schemaFlag}`
}

export async function locateTable (sessions: Sessions, { table }: Names): Promise<Location> {
  const text = `SELECT current_database()::text, nspname::text
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = '${table}'::regclass`
  const [row] = await sessions.deadlines.limit(() => sessions.rows<[database: string, schema: string]>({ text }))
  return { database: row![0], schema: row![1] }
}
