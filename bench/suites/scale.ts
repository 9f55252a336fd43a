import { until } from '../../test/support/until.js'
import { pluginPostgres, withSettings, type Contender } from '../contenders.js'
import type { Bench, Suite } from '../harness/bench.js'
import { payment, useKeys } from '../harness/client.js'
import { CONNECTIONS, warm } from '../harness/compare.js'
import { figure, median, printTable, progress } from '../harness/report.js'
import { startServer, type Server } from '../harness/server.js'
import { takeTurn, type Turn } from '../harness/turn.js'

const EXPIRED_SHARE = 0.5

// Copies of a real record. The expired ones are a millisecond apart, so the backlog is known without counting it.
const FILL = `
  INSERT INTO idempotency_keys (id, token, fingerprint, answer, lease_until, expires_at, reap_after)
  SELECT gen_random_uuid(), token, fingerprint, answer, expiry, expiry, expiry
  FROM (SELECT * FROM idempotency_keys LIMIT 1) model, generate_series(1, $1::integer) n,
    LATERAL (SELECT now() + CASE WHEN n <= $2::integer THEN (n - $2) * interval '1 ms' ELSE interval '12 hours' + n * interval '1 us' END AS expiry) e`
const BACKLOG = `
  SELECT coalesce(extract(epoch FROM max(reap_after) - min(reap_after)) * 1000, 0) FROM idempotency_keys WHERE reap_after < now()`

// A large table cannot be emptied between turns, so here the states follow one another, with an empty table at both ends.
async function measure (bench: Bench, contender: Contender): Promise<void> {
  const { rows, rounds = 3, seconds = 2, connections = CONNECTIONS } = bench.options
  const load = { workload: payment, connections, seconds }
  const { client } = await bench.postgres()
  const value = async (sql: string) => (await client.query({ text: sql, rowMode: 'array' })).rows[0]![0]
  const backlog = async () => Number(await value(BACKLOG))
  const walWritten = async () => Number(await value("SELECT pg_current_wal_lsn() - '0/0'"))
  const backends = () => value("SELECT array_agg(pid) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()")
  const states: Array<{ name: string, turns: Turn[], reapedPerSecond: number, walBytes: number }> = []

  async function play (name: string, server: Server, table: 'empty' | 'large'): Promise<void> {
    progress(`Scale: ${name}`)
    const untouched = await backlog()
    if (table === 'large') await until(async () => await backlog() < untouched || untouched === 0)
    await warm(bench, server, load)
    const [backlogBefore, walBefore, startedAt] = [await backlog(), await walWritten(), performance.now()]
    const turns = []
    for (let round = 0; round < rounds; round++) {
      if (table === 'empty') await server.emptyStores()
      turns.push(await takeTurn(bench, server, load))
    }
    const [elapsedMs, backlogAfter] = [performance.now() - startedAt, await backlog()]
    if (table === 'large' && backlogAfter === 0) throw new Error(`The reaper ran out of work during "${name}": raise --rows, or lower --rounds`)
    const reapedPerSecond = table === 'empty' ? NaN : (backlogBefore - backlogAfter) / elapsedMs * 1000
    const walBytes = (await walWritten() - walBefore) / turns.reduce((sum, turn) => sum + turn.answered, 0)
    states.push({ name, turns, reapedPerSecond, walBytes })
  }

  // Idle connections stay open, and so keep their plans, while the table fills.
  const server = await startServer(bench, withSettings(contender, { pool: { idleTimeoutMillis: 0 } }))
  await server.emptyStores()
  await play('empty table, before', server, 'empty')
  // The copies below take more room than these rows, whose answers went into the space that a page keeps for updates.
  const bytesPerRow = async (size: string) =>
    figure(Number(await value(`SELECT ${size}('idempotency_keys') / count(*) FROM idempotency_keys`)))
  const sizes = `A row takes ${await bytesPerRow('pg_table_size')} B of table and ${await bytesPerRow('pg_indexes_size')} B of indexes.`

  // The worst case for a cached plan: statistics that say "empty", and no autovacuum to correct them.
  await server.emptyStores()
  await client.query('ALTER TABLE idempotency_keys SET (autovacuum_enabled = off)')
  await client.query('VACUUM ANALYZE idempotency_keys')
  await useKeys(server, payment, 200, 8)
  const planners: number[] = await backends()
  progress(`Scale: inserting ${figure(rows)} rows`)
  await client.query(FILL, [rows, Math.round(rows * EXPIRED_SHARE)])
  await client.query('CHECKPOINT')
  await play('large table, plans made when empty', server, 'large')
  const survivors: number[] = await backends()
  await server.stop()

  await client.query('ALTER TABLE idempotency_keys RESET (autovacuum_enabled)')
  await client.query('ANALYZE idempotency_keys')
  const fresh = await startServer(bench, contender)
  await play('large table, new process', fresh, 'large')
  await fresh.emptyStores()
  await play('empty table, after', fresh, 'empty')
  await fresh.stop()

  const middle = (turns: Turn[], measure: keyof Turn) => median(turns.map(turn => turn[measure]))
  const emptyRate = middle([...states[0]!.turns, ...states.at(-1)!.turns], 'perSecond')
  const kept = planners.filter(pid => survivors.includes(pid)).length
  printTable(
    `${contender.name} with ${figure(rows)} rows, first request, ${connections} connections`,
    `Medians of ${rounds} × ${seconds} s. ${EXPIRED_SHARE * 100}% of the rows have expired. ${kept} of the ${planners.length} connections that planned on the empty table lasted through the large one. ${sizes}`,
    states.map(({ name, turns, reapedPerSecond, walBytes }) => ({
      state: name,
      'requests/s': figure(middle(turns, 'perSecond')),
      '× empty': figure(middle(turns, 'perSecond') / emptyRate, 2),
      'p99 ms': figure(middle(turns, 'p99Ms'), 2),
      'store CPU µs': figure(middle(turns, 'storeMicros'), 1),
      'WAL bytes a request': figure(walBytes),
      'rows reaped/s': figure(reapedPerSecond)
    }))
  )
}

export const scale: Suite = async bench => {
  for (const contender of bench.select([pluginPostgres])) {
    const { client } = await bench.postgres()
    // The misleading statistics are for the plugin's connections, not for this one.
    await client.query('SET enable_seqscan = off')
    await measure(bench, contender)
    await client.query('RESET enable_seqscan')
  }
}
