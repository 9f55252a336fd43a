import { setTimeout as sleep } from 'node:timers/promises'
import type { Deadlines } from '../../core/deadlines.js'
import type { StoreContext } from '../../core/store.js'
import type { PostgresPool } from './pool.js'
import { ignore, PooledClient } from './pooled-client.js'

interface Statement {
  texts: string[]
  connection: PooledClient
}

// A role sees only its own backends, so we undo a SET ROLE by the app. With track_activities off, Postgres shows
// no text, and a blocked backend then counts for every statement. A backend that waits for its client, as when the
// network loses a large reply, is not making progress on the statement.
const slowStatementsSql = (minAgeMs: number): string => `SET LOCAL ROLE NONE;
  SELECT DISTINCT query FROM pg_stat_activity WHERE datname = current_database() AND (
    state = 'active' AND wait_event_type IS DISTINCT FROM 'Client' AND xact_start < now() - interval '${minAgeMs} milliseconds'
    OR state = 'disabled' AND (wait_event_type = 'Lock' OR wait_event = 'SyncRep')
  )`

/**
 * Decides what happens to a connection whose statement has had no answer within `timeoutMs`.
 *
 * Closing it would not end a backend that waits for a lock or a synchronous standby, so each timeout would add a
 * backend. Cancelling it would make a commit visible before the standby has it. So we keep waiting while Postgres
 * is running the statement. We ask on a new connection, and close the old one only if Postgres is not running it,
 * which means that the network lost the statement or its reply.
 *
 * Statements are matched by their text, because PgBouncer hides which backend runs them.
 */
export class StallMonitor {
  readonly #pool: PostgresPool | null
  readonly #deadlines: Deadlines
  readonly #context: StoreContext
  readonly #overdue = new Set<Statement>()
  #polling = false
  #closed = false

  /** `pool` is for the monitor alone. Without one there is no way to ask, so an overdue connection is closed. */
  constructor (pool: PostgresPool | null, deadlines: Deadlines, context: StoreContext) {
    this.#pool = pool
    this.#deadlines = deadlines
    this.#context = context
  }

  /** Makes sure that `answer` settles, unless Postgres is still running `text`, or one of several, or cannot be reached. */
  watch (connection: PooledClient, text: string | string[], answer: Promise<unknown>): void {
    this.#deadlines.limit(() => answer.then(ignore, ignore), () => {
      if (this.#pool === null || this.#closed) return connection.destroy()
      const statement = { texts: [text].flat(), connection }
      const forget = (): boolean => this.#overdue.delete(statement)
      this.#overdue.add(statement)
      answer.then(forget, forget)
      if (!this.#polling) this.#poll(this.#pool)
    }).catch(ignore)
  }

  /** Closes the overdue connections, because a pool cannot end while they are checked out. */
  close (): void {
    this.#closed = true
    for (const { connection } of this.#overdue) connection.destroy()
  }

  async #poll (pool: PostgresPool): Promise<void> {
    this.#polling = true
    while (this.#overdue.size > 0) {
      await this.#closeSilentConnections(pool).catch(error => this.#closed || this.#context.onError(error))
      await sleep(this.#context.timeoutMs / 2, undefined, { ref: false })
    }
    this.#polling = false
  }

  async #closeSilentConnections (pool: PostgresPool): Promise<void> {
    const statements = [...this.#overdue]
    const probe = await PooledClient.acquire(pool, this.#deadlines)
    const query = { text: slowStatementsSql(this.#context.timeoutMs / 2) }
    // The probe is never reused, because an idle connection may have gone silent too.
    const rows = await this.#deadlines.limit(() => probe.rows<[prefix: string]>(query)).finally(probe.destroy)
    for (const statement of statements) {
      // Postgres shows only the start of a long statement.
      const isRunning = rows.some(([prefix]) => statement.texts.some(text => text.startsWith(prefix)))
      if (!isRunning && this.#overdue.has(statement)) statement.connection.destroy()
    }
  }
}
