import type { Deadlines } from '../../core/deadlines.js'
import { StoreError } from '../../core/errors.js'
import type { PostgresClient, PostgresPool } from './pool.js'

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
    // In the pool's callback: by a promise's next turn, the client may already have read an error.
    const connecting = new Promise<Loan>((resolve, reject) => {
      pool.connect((error, client) => error ? reject(error) : resolve(new Loan(client as PostgresClient)))
    })
    try {
      return await deadlines.limit(() => connecting, () => connecting.then(loan => loan.giveBack(), ignore))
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
