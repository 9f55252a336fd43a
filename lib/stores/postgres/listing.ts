// Finds the keys whose lease has lapsed: through the index of unfinished rows if the table has it, and otherwise by
// walking the primary key.
import type { LapsedPage } from '../../core/store.js'
import type { Names } from './names.js'
import { leaseEnd } from './side-tables.js'
import type { Sessions } from './sessions.js'
import { UNFINISHED } from './statements.js'
import { findIndexSql, IS_INDEXED, POSITION } from './unfinished-index.js'

const WALK_PAGE_ROWS = 5000
const INDEX_PAGE_ROWS = 1000

// A walk's cursor is an id, and no id starts like this.
const INDEX_CURSOR = '@@'

/** Each lapsed row of a page, and the last row of a full page, which alone has a `position`. */
type Row = [id: string, lapsedMs: string | null, position: string | null]

function pageSql (names: Names, position: string, condition: string, pageRows: number): string {
  return `SELECT id, CASE WHEN lapsed_ms >= 0 THEN floor(lapsed_ms)::text END, CASE WHEN n = ${pageRows} THEN position::text END
    FROM (
      SELECT id, ${position} AS position, row_number() OVER (ORDER BY ${position}) AS n,
        CASE WHEN ${UNFINISHED} THEN extract(epoch FROM now() - ${leaseEnd(names)}) * 1000 END AS lapsed_ms
      FROM ${names.table} k WHERE ${condition} ORDER BY ${position} FETCH FIRST ${pageRows} ROWS WITH TIES
    ) page WHERE lapsed_ms >= 0 OR n = ${pageRows}`
}

/** Only a plain index scan marks the entries of finished keys as dead, so that the next scan skips them. */
export function indexPageSql (names: Names, after: bigint | null): string {
  const condition = after === null ? IS_INDEXED : `${IS_INDEXED} AND ${POSITION} > '${after}'`
  return `SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;
    ${pageSql(names, POSITION, condition, INDEX_PAGE_ROWS)}`
}

export class Listing {
  readonly #sessions: Sessions
  readonly #names: Names
  #cleanUpCursor: string | null = null

  constructor (sessions: Sessions, names: Names) {
    this.#sessions = sessions
    this.#names = names
  }

  async hasIndex (): Promise<boolean> {
    const [row] = await this.#sessions.rows<[isValid: string]>({ text: findIndexSql(this.#names) })
    return row?.[0] === 'true'
  }

  async page (cursor: string | null): Promise<LapsedPage> {
    if (cursor === null ? await this.hasIndex() : cursor.startsWith(INDEX_CURSOR)) return this.#indexPage(cursor)
    const text = pageSql(this.#names, 'id', 'id > $1', WALK_PAGE_ROWS)
    return pageOf(await this.#sessions.rows<Row>({ text, values: [cursor ?? ''] }), '')
  }

  /** Scans the index's next page, so that dead entries do not pile up while nobody lists. */
  async cleanUpIndex (): Promise<void> {
    if (await this.hasIndex()) this.#cleanUpCursor = (await this.#indexPage(this.#cleanUpCursor)).cursor
  }

  async #indexPage (cursor: string | null): Promise<LapsedPage> {
    const text = indexPageSql(this.#names, cursor === null ? null : BigInt(cursor.slice(INDEX_CURSOR.length)))
    return pageOf(await this.#sessions.rows<Row>({ text }), INDEX_CURSOR)
  }
}

function pageOf (rows: Row[], cursorPrefix: string): LapsedPage {
  const lapsed = rows.filter(([, lapsedMs]) => lapsedMs !== null)
  const position = rows.find(([, , position]) => position !== null)?.[2]
  return {
    ids: lapsed.map(([id]) => id),
    lapsedMs: lapsed.map(([, lapsedMs]) => Number(lapsedMs)),
    cursor: position === undefined ? null : cursorPrefix + position
  }
}
