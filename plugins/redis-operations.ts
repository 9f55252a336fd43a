// Only the Redis store needs this file. With the Postgres store, a row commits together with its key's answer.
//
// Redis cannot take part in that commit, so a crash or a loss of Redis's data can leave a payment whose key has no
// answer. The handler then runs again, and must find the payment instead of making another. So the statement that
// inserts a payment or refund also writes an operation row, which links it to its account, key and `operationId`.
import { randomUUID } from 'node:crypto'
import type { FastifyRequest } from 'fastify'
import fp from 'fastify-plugin'
import type { IdempotencyRouteOptions } from '../lib/index.js'
import type { Config } from './config.js'
import { query, type Queryable } from './database/query.js'
import type { Table } from './payments/tables.js'
import { Problem } from './problems.js'

declare module 'fastify' {
  interface FastifyInstance {
    redisOperations?: RedisOperations
  }
  interface FastifyRequest {
    /** When the request arrived, on the monotonic clock. It is set only with the Redis store. */
    arrivedAtMs: number
  }
}

class RedisOperations {
  /** A route that writes through `insertOnce` can safely run again, after a failure or a crash. */
  readonly routeOptions: IdempotencyRouteOptions = { onFailure: 'release', onAbandoned: 'rerun' }

  constructor (private readonly db: Queryable, private readonly config: Config) {}

  /**
   * Inserts a row, or returns the one that an earlier attempt at the same request inserted. The write is a single
   * statement, so it holds no lock if this process freezes.
   *
   * The operation row expires `ttlMs` from now. Redis stores the answer later and so keeps it longer: by the time
   * Redis drops the key, the operation row has expired too, and the key can pay again.
   */
  async insertOnce<Row> (request: FastifyRequest, table: Table<Row>, row: Record<string, unknown>): Promise<Row> {
    const { key, operationId, release } = request.idempotency!
    const operation = [request.account, key, operationId, randomUUID(), this.config.IDEMPOTENCY_TTL_MS]
    const columns = Object.keys(row)

    const [inserted] = await query<Row>(this.db, `
      WITH operation AS (
        INSERT INTO operations (account, idempotency_key, operation_id, row_id, expires_at)
        VALUES ($1, $2, $3, $4, now() + $5 * interval '1 millisecond')
        ON CONFLICT (account, idempotency_key) DO UPDATE
          SET operation_id = excluded.operation_id, row_id = excluded.row_id, expires_at = excluded.expires_at
          WHERE operations.expires_at <= now() - $6 * interval '1 millisecond'
        RETURNING row_id
      )
      INSERT INTO ${table.name} (id, ${columns.join(', ')})
      SELECT row_id, ${columns.map((_, index) => `$${index + 7}`).join(', ')} FROM operation
      RETURNING ${table.columns}`,
    [...operation, this.lookBackMs(request), ...Object.values(row)])

    // This needs a second statement, because the first one's snapshot cannot see a row that it had to wait for.
    // The first has already found that the operation row is in force, so we do not check its expiry again.
    const result = inserted ?? await this.select(request, table, '', [])
    if (result !== undefined) return result

    // Redis has lost the key, which belongs to another request. This refusal must not be stored as the key's answer.
    release()
    const detail = 'This Idempotency-Key was used for a different request. Use a new key for a new request.'
    throw new Problem(422, 'idempotency_key_reused', detail)
  }

  /** Returns the row that an earlier attempt at the same request inserted, unless its key has expired. */
  findEarlier<Row> (request: FastifyRequest, table: Table<Row>): Promise<Row | undefined> {
    const inForce = "AND expires_at > now() - $4 * interval '1 millisecond'"
    return this.select(request, table, inForce, [this.lookBackMs(request)])
  }

  private async select<Row> (request: FastifyRequest, table: Table<Row>, condition: string, values: unknown[]) {
    const { key, operationId } = request.idempotency!
    const [row] = await query<Row>(this.db, `
      SELECT ${table.columns} FROM ${table.name} WHERE id = (
        SELECT row_id FROM operations WHERE account = $1 AND idempotency_key = $2 AND operation_id = $3 ${condition}
      )`,
    [request.account, key, operationId, ...values])
    return row
  }

  /**
   * We compare an operation row's expiry with the time the request arrived, so a retry that stalls cannot pay again.
   * A recovery comes a whole lease after the claim, so it can look back that far without reaching the key's previous
   * use. `pg` calls `toPostgres` as it sends the statement, so the time includes any wait for a connection.
   */
  private lookBackMs (request: FastifyRequest): { toPostgres: () => number } {
    const minimumMs = request.idempotency!.recovered ? this.config.IDEMPOTENCY_LEASE_MS : 0
    return { toPostgres: () => Math.max(performance.now() - request.arrivedAtMs, minimumMs) }
  }
}

export default fp<Config>(async (app, config) => {
  app.decorate('redisOperations', new RedisOperations(app.pg.pool, config))
  app.decorateRequest('arrivedAtMs', 0)
  app.addHook('onRequest', (request, _reply, done) => {
    request.arrivedAtMs = performance.now()
    done()
  })
}, { name: 'redis-operations', dependencies: ['database'] })
