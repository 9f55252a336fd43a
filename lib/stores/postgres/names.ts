import { aString, type Rule } from '../../core/check-options.js'

export interface PostgresNameOptions {
  /** Default: `idempotency_keys`. The store's other tables, its functions and its indexes are named after it. */
  table?: string
  /** Default: the connection's search path. Name it if handlers change that path through `tx`. */
  schema?: string
}

export const DEFAULT_TABLE = 'idempotency_keys'

// A name must leave room for the longest suffix, and hold nothing that needs escaping in any kind of SQL quotes.
export const NAME_RULES: Record<keyof PostgresNameOptions, Rule> = {
  table: aString(/^[\w-]{1,50}$/, 'up to 50 letters, digits, underscores and hyphens'),
  schema: aString(/^[\w-]{1,63}$/, 'up to 63 letters, digits, underscores and hyphens')
}

/** The store's SQL identifiers. They are quoted, and qualified with the schema where SQL allows it. */
export interface Names {
  schema: string | undefined
  table: string
  /** Neither quoted nor qualified, as the catalog has it. */
  bareTable: string
  primaryKey: string
  reapIndex: string
  /** Neither quoted nor qualified. */
  bareUnfinishedIndex: string
  commit: string
  steps: string
  leases: string
  resumes: string
  record: string
  confirm: string
  onCommit: string
}

export function namesOf ({ table = DEFAULT_TABLE, schema }: PostgresNameOptions): Names {
  return namesIn(schema === undefined ? undefined : `"${schema}"`, table)
}

/** `schema` is SQL, so it is quoted already. */
export function namesIn (schema: string | undefined, table: string): Names {
  const qualifier = schema === undefined ? '' : `${schema}.`
  return {
    schema,
    table: `${qualifier}"${table}"`,
    bareTable: table,
    primaryKey: `"${table}_pkey"`,
    reapIndex: `"${table}_reap_after"`,
    bareUnfinishedIndex: `${table}_unfinished`,
    commit: `${qualifier}"${table}_commit"`,
    steps: `${qualifier}"${table}_steps"`,
    leases: `${qualifier}"${table}_leases"`,
    resumes: `${qualifier}"${table}_resumes"`,
    record: `${qualifier}"${table}_record"`,
    confirm: `${qualifier}"${table}_confirm"`,
    onCommit: `${qualifier}"${table}_on_commit"`
  }
}
