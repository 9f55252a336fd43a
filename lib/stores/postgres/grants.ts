import type { Names } from './names.js'
import { RECORD_PARAMETERS } from './record-step.js'
import type { Sessions } from './sessions.js'

/**
 * Postgres hides the tables of a schema that the role may not use, and would report the store's table as missing.
 * This looks in the catalog for such a schema: the named one, or any on the search path.
 */
export function checkSchemaGrant (sessions: Sessions, { schema, table, bareTable }: Names): Promise<void> {
  const isSearched = schema === undefined
    ? `to_regclass('${table}') IS NULL AND nspname IN (
        SELECT replace(trim(entry, ' "'), '$user', current_user)
        FROM unnest(string_to_array(current_setting('search_path'), ',')) entry
      )`
    : `n.oid = to_regnamespace('${schema}')`
  return refuseMissing(sessions, `SELECT 'USAGE ON SCHEMA ' || quote_ident(nspname)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relname = '${bareTable}' AND NOT has_schema_privilege(n.oid, 'USAGE') AND ${isSearched}`)
}

/** Postgres's own error says only "permission denied", and a read-only server refuses a write before it checks grants. */
export function checkTableGrants (
  sessions: Sessions, { table, steps, leases, resumes, commit, record }: Names
): Promise<void> {
  return refuseMissing(sessions, `SELECT privilege || ' ON ' || name
    FROM unnest(ARRAY['${table}', '${steps}', '${leases}', '${resumes}']) name,
      unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege
    WHERE NOT has_table_privilege(name, privilege)
    UNION ALL SELECT 'EXECUTE ON FUNCTION ' || signature
    FROM unnest(ARRAY['${commit}(text, text, float8, bytea)', '${record}(${RECORD_PARAMETERS})']) signature
    WHERE NOT has_function_privilege(signature, 'EXECUTE')`)
}

async function refuseMissing (sessions: Sessions, missingSql: string): Promise<void> {
  const text = `SELECT format('GRANT %s TO %I;', missing, current_user) FROM (${missingSql}) grants (missing)`
  const rows = await sessions.deadlines.limit(() => sessions.rows<[grant: string]>({ text }))
  if (rows.length > 0) throw new Error(`the role lacks a grant. As the table's owner, run: ${rows.join(' ')}`)
}
