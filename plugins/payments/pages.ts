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

/** Newest first. The cursor is the id of the last row seen, so a page costs the same at any depth. */
export async function readPage<Row> (db: Queryable, table: Table, owner: string, { limit, cursor }: PageRequest): Promise<Page<Row>> {
  const owned = `FROM ${table.name} WHERE ${table.owner} = $1`
  const after = cursor === undefined ? '' : `AND (created_at, id) < (SELECT created_at, id ${owned} AND id = $3)`
  const rows = await query<Row & { id: string }>(
    db,
    `SELECT id, ${table.columns} ${owned} ${after} ORDER BY created_at DESC, id DESC LIMIT $2`,
    cursor === undefined ? [owner, limit + 1] : [owner, limit + 1, cursor]
  )

  if (rows.length === 0 && cursor !== undefined) {
    const known = await query(db, `SELECT ${owned} AND id = $2`, [owner, cursor])
    if (known.length === 0) throw invalidRequest('"cursor" must be the nextCursor of an earlier page of this list.')
  }
  const data = rows.slice(0, limit)
  return { data, nextCursor: rows.length > limit ? data.at(-1)!.id : null }
}
