// The index of rows that have no answer, for the option `indexUnfinished`. It is not part of the schema, because with
// it, storing an answer has to add an entry to each of the table's other indexes.
import type { Deadlines } from '../../core/deadlines.js'
import { StoreError } from '../../core/errors.js'
import type { Names } from './names.js'
import type { PostgresPool } from './pool.js'
import { ignore, PooledClient } from './pooled-client.js'

// Every finished key leaves a dead entry. A scan marks it, and the next insert into that page reuses its space. A hash
// sends inserts to every page, so the index stays small without VACUUM, even for keys that grow with time.
export const POSITION = 'hashtextextended(id, 0)'

// The planner cannot tell that this means `answer IS NULL`. If it could, it might scan the whole index, which looks
// empty, in statements that should look one key up.
export const IS_INDEXED = 'num_nulls(answer) = 1'

export function createIndexSql ({ table, bareUnfinishedIndex }: Names, command: string): string {
  return `${command} "${bareUnfinishedIndex}" ON ${table} (${POSITION}) WHERE ${IS_INDEXED}`
}

/** Returns whether the index is complete, and its name as SQL. It returns no row if there is no index. */
export function findIndexSql ({ table, bareUnfinishedIndex }: Names): string {
  return `SELECT indisvalid::text, indexrelid::regclass::text FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE indrelid = '${table}'::regclass AND relname = '${bareUnfinishedIndex}'`
}

/** Builds the index without blocking writes. On a large table that takes long, so requests are served meanwhile. */
export class IndexBuild {
  /** It never rejects. */
  readonly ended: Promise<void>
  readonly #names: Names
  #connection: PooledClient | undefined
  #isDetached = false

  constructor (pool: PostgresPool, names: Names, deadlines: Deadlines, onError: (error: unknown) => void) {
    this.#names = names
    this.ended = this.#run(pool, deadlines).catch(error => {
      if (!this.#isDetached) onError(missingIndex(names, StoreError.from(error).message))
    })
  }

  /** Stops waiting. Postgres goes on with a build whose client has left. */
  detach (): void {
    this.#isDetached = true
    this.#connection?.destroy()
  }

  async #run (pool: PostgresPool, deadlines: Deadlines): Promise<void> {
    const connection = this.#connection = await PooledClient.acquire(pool, deadlines)
    const firstRow = async (text: string): Promise<string[]> => (await connection.rows<string[]>({ text }))[0] ?? []
    const lock = `hashtext('fastify-idempotency-key'), '${this.#names.table}'::regclass::integer`
    try {
      // The lock is taken only for a build, because behind PgBouncer the unlock may reach another backend.
      const [isBuilt] = await firstRow(findIndexSql(this.#names))
      if (isBuilt === 'true' || this.#isDetached) return
      // Two builds would deadlock, so one instance builds and the others go on.
      const [hasLock] = await firstRow(`SELECT pg_try_advisory_lock(${lock})::text`)
      if (hasLock !== 'true') return
      try {
        const [isValid, name] = await firstRow(findIndexSql(this.#names))
        // A build that was interrupted leaves an index that Postgres maintains and never uses.
        if (isValid === 'false') await firstRow(`DROP INDEX CONCURRENTLY ${name}`)
        if (isValid !== 'true') await firstRow(createIndexSql(this.#names, 'CREATE INDEX CONCURRENTLY'))
      } finally {
        await firstRow(`SELECT pg_advisory_unlock(${lock})::text`).catch(ignore)
      }
    } finally {
      connection.release()
    }
  }
}

export function missingIndex (names: Names, cause: string): StoreError {
  return new StoreError(`the index for "indexUnfinished" is missing (${cause}), so listings read every key. As the ` +
    `table's owner, run: ${createIndexSql(names, 'CREATE INDEX CONCURRENTLY')}`, false)
}
