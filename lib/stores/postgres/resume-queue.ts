// The resume queue is a small table beside the key table. It has a row for each unfinished key that has saved its
// request, so finding due keys never reads a finished one, and routes without `resume` never write to it.
import type { ResumeEntry, ResumeQuery, ScheduledResume } from '../../core/store.js'
import type { Batcher } from '../batcher.js'
import { writeBatcher } from './batches.js'
import type { Names } from './names.js'
import type { Sessions } from './sessions.js'

export function resumeTableSql ({ resumes }: Names): string {
  return `CREATE TABLE ${resumes} (
      due_at timestamptz NOT NULL,
      route text COLLATE "C",
      id text COLLATE "C",
      token text NOT NULL,
      PRIMARY KEY (id, route)
    );
    CREATE INDEX ON ${resumes} (route, due_at);`
}

// These writes wait for a locked row instead of skipping it, because only the store's own short statements lock one.
const noneIsBusy = (calls: string): string => `SELECT n::text FROM ${calls} WHERE false`

export class ResumeQueue {
  readonly #sessions: Sessions
  readonly #names: Names
  readonly #schedule: Batcher<ScheduledResume, boolean>
  readonly #cancel: Batcher<ResumeEntry, boolean>

  constructor (sessions: Sessions, names: Names) {
    this.#sessions = sessions
    this.#names = names
    this.#schedule = writeBatcher<ScheduledResume>(sessions, {
      name: 'scheduleResume',
      members: ['route', 'id', 'token', 'delayMs'],
      sql: calls => `WITH calls AS MATERIALIZED (SELECT * FROM ${calls}), written AS (
        INSERT INTO ${names.resumes} (id, route, token, due_at)
        SELECT DISTINCT ON (id, route) id, route, token, now() + "delayMs" * interval '1 millisecond'
        FROM calls ORDER BY id, route, n DESC
        ON CONFLICT (id, route) DO UPDATE SET token = excluded.token, due_at = excluded.due_at
      ) SELECT n::text FROM calls`,
      busySql: noneIsBusy
    })
    this.#cancel = writeBatcher<ResumeEntry>(sessions, {
      name: 'cancelResume',
      members: ['route', 'id', 'token'],
      sql: calls => `DELETE FROM ${names.resumes} q USING ${calls}, LATERAL (
        SELECT ctid AS place FROM ${names.resumes} WHERE id = call.id AND route = call.route AND token = call.token
        FOR UPDATE
      ) locked WHERE q.ctid = locked.place RETURNING n::text`,
      busySql: noneIsBusy
    })
  }

  async schedule (resume: ScheduledResume): Promise<void> {
    await this.#schedule.push(resume, 0)
  }

  cancel (entry: ResumeEntry): Promise<boolean> {
    return this.#cancel.push(entry, 0)
  }

  async take ({ route, limit, delayMs }: ResumeQuery): Promise<ResumeEntry[]> {
    const { resumes } = this.#names
    const text = `UPDATE ${resumes} SET due_at = now() + $3::float8 * interval '1 millisecond' WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM ${resumes} WHERE route = $1 AND due_at <= now() ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED
    )) RETURNING id, token`
    const rows = await this.#sessions.rows<[id: string, token: string]>({ text, values: [route, limit, delayMs] })
    return rows.map(([id, token]) => ({ route, id, token }))
  }

  /** Deletes the rows of routes that no instance resumes any more, once their keys are finished or gone. */
  async reap (maxRows: number): Promise<number> {
    const { resumes, table } = this.#names
    const text = `DELETE FROM ${resumes} WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM ${resumes} q WHERE due_at < now() - interval '1 hour'
      AND (SELECT k.answer IS NULL FROM ${table} k WHERE k.id = q.id) IS NOT TRUE
      LIMIT ${maxRows} FOR UPDATE SKIP LOCKED
    )) RETURNING ''`
    return (await this.#sessions.rows({ text })).length
  }
}
