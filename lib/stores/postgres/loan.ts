import type { Deadlines } from '../../core/deadlines.js'
import { StoreError } from '../../core/errors.js'
import { isFromStandby, type PostgresClient, type PostgresPool, sqlStateOf } from './pool.js'

function ignore (): void {}

/** A connection borrowed from a pool, which goes back exactly once. */
export class Loan {
  readonly client: PostgresClient
  #returned = false

  private constructor (client: PostgresClient) {
    this.client = client
    // Its queries fail with the same error. With no listener, losing the connection would end the process.
    client.on('error', ignore)
  }

  static async take (pool: PostgresPool, deadlines: Deadlines): Promise<Loan> {
    const connecting = pool.connect() as Promise<PostgresClient>
    try {
      return new Loan(await deadlines.limit(() => connecting, () => connecting.then(client => client.release(), ignore)))
    } catch (error) {
      throw new StoreError(`no connection to Postgres: ${StoreError.from(error).message}`, false)
    }
  }

  giveBack (): void {
    if (this.#returned) return
    this.#returned = true
    this.client.release()
    this.client.off('error', ignore)
  }

  /** For a connection that is silent, broken, or inside a transaction. */
  readonly destroy = (): void => {
    if (this.#returned) return
    this.#returned = true
    // Releasing alone would wait for a pipelined client's queries.
    this.client.connection?.stream.destroy()
    this.client.release(true)
  }
}

export type StatementResult<Row> =
  | { kind: 'rows', rows: Row[] }
  | { kind: 'refused', sqlState: string, error: StoreError }

// The app may have replaced pg's type parsers, or asked for binary results. Only a text column reads the same either way.
const AS_TEXT = { getTypeParser: () => String }

/** Runs one statement, in a transaction of its own. With parameters, its columns must be text. Rejects only when the connection fails. */
export async function runStatement<Row extends Array<string | null>> (
  pool: PostgresPool, deadlines: Deadlines, text: string, values: unknown[] = []
): Promise<StatementResult<Row>> {
  const loan = await Loan.take(pool, deadlines)
  try {
    return await deadlines.limit<StatementResult<Row>>(() => loan.client.query<Row>({ text, values, rowMode: 'array', types: AS_TEXT }).then(
      ({ rows }) => ({ kind: 'rows', rows }),
      (error: unknown) => {
        const sqlState = sqlStateOf(error)
        if (sqlState === undefined) throw error
        if (isFromStandby(error)) loan.destroy()
        return { kind: 'refused', sqlState, error: StoreError.from(error, false) }
      }
    ))
  } catch (error) {
    loan.destroy()
    throw error
  } finally {
    loan.giveBack()
  }
}

export async function queryRows<Row extends Array<string | null>> (
  pool: PostgresPool, deadlines: Deadlines, text: string, values?: unknown[]
): Promise<Row[]> {
  const result = await runStatement<Row>(pool, deadlines, text, values)
  if (result.kind === 'refused') throw result.error
  return result.rows
}
