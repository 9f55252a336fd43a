import { query, type Queryable } from '../database/query.js'
import { invalidRequest } from '../problems.js'
import type { Table } from './tables.js'

export interface PageRequest {
  limit: number
  cursor?: string
}

export interface Page<Row> {
  data: Row[]
  nextCursor: string | null
}

/**
 * Reads the rows whose columns equal `filter`, newest first. A filter that is undefined is left out. The cursor is the
 * id of the last row seen, so a page costs the same at any depth.
 */
export async function readPage<Row> (
  db: Queryable, table: Table<Row>, filter: Record<string, string | undefined>, { limit, cursor }: PageRequest
): Promise<Page<Row>> {
  const values: unknown[] = []
  const bind = (value: unknown): string => `$${values.push(value)}`

  const conditions = Object.entries(filter).filter(([, value]) => value !== undefined)
  const list = `FROM ${table.name} WHERE ${conditions.map(([name, value]) => `${name} = ${bind(value)}`).join(' AND ')}`
  const cursorRow = cursor === undefined ? null : `SELECT created_at, id ${list} AND id = ${bind(cursor)}`
  const rows = await query<Row & { id: string }>(db, `
    SELECT id, ${table.columns} ${list} ${cursorRow === null ? '' : `AND (created_at, id) < (${cursorRow})`}
    ORDER BY created_at DESC, id DESC LIMIT $${values.length + 1}`,
  [...values, limit + 1])

  if (rows.length === 0 && cursorRow !== null && (await query(db, cursorRow, values)).length === 0) {
    throw invalidRequest('"cursor" must be the nextCursor of an earlier page of this list.')
  }
  const data = rows.slice(0, limit)
  return { data, nextCursor: rows.length > limit ? data.at(-1)!.id : null }
}
