import { randomBytes } from 'node:crypto'
import type { PostgresClient, QueryClass, Wire, WireValue } from './pool.js'
import { ignore, type PooledClient } from './pooled-client.js'

export interface Statement {
  text: string
  values: readonly WireValue[]
  /** Whether the connection may keep the statement prepared for its next use. */
  prepare: boolean
}

const UNNAMED = ''

const pipelines = new WeakMap<PostgresClient, Pipeline>()

/**
 * Sends several statements on one of the app's connections in one round trip. Postgres skips the rest once one has
 * failed, and refuses any text that holds two statements. There is one of these for each connection.
 */
export class Pipeline {
  /** The role that the pool gave the connection, or `none`. */
  readonly role: string
  /** Null behind a pooler, where the next transaction may run on a backend that lacks our statements. */
  readonly #namesByText: Map<string, string> | null
  readonly #namePrefix = `idempotency_${randomBytes(8).toString('hex')}_`

  private constructor (client: PostgresClient, role: string, isDirect: boolean) {
    this.role = role
    this.#namesByText = isDirect ? new Map() : null
    // Some apps reset a connection before they return it to the pool.
    client.connection.on('commandComplete', ({ text }) => {
      if (text === 'DISCARD ALL' || text.startsWith('DEALLOCATE')) this.#namesByText?.clear()
    })
  }

  static of (client: PostgresClient): Pipeline | undefined {
    return pipelines.get(client)
  }

  /** Asks a connection that is outside a transaction for its role, and whether it leads straight to a backend. */
  static async create (connection: PooledClient): Promise<Pipeline> {
    const [row] = await connection.rows<[role: string]>({ text: "SELECT current_setting('role')" })
    const pipeline = new Pipeline(connection.client, row![0], await connection.isDirect())
    pipelines.set(connection.client, pipeline)
    return pipeline
  }

  /** Rows that the statements return are dropped. */
  send (connection: PooledClient, statements: Statement[]): Promise<void> {
    // A client with `pipeline: true` takes a custom query only if it is an instance of pg's own class.
    const query = Object.assign(new connection.Query(statements.at(-1)!.text), {
      submit: (wire: Wire) => this.#write(wire, statements),
      handleDataRow: ignore,
      handleCommandComplete: ignore
    })
    return connection.submit(query, undefined).catch(error => {
      // Postgres did not prepare the statements that it skipped, and the one that failed may be out of date.
      this.#namesByText?.clear()
      throw error
    })
  }

  #write (wire: Wire, statements: Statement[]): void {
    let unnamedText: string | undefined
    wire.stream.cork?.()
    for (const { text, values, prepare } of statements) {
      const name = prepare ? this.#prepare(wire, text) : UNNAMED
      if (name === UNNAMED && text !== unnamedText) wire.parse({ name, text: unnamedText = text })
      wire.bind({ statement: name, values })
      wire.execute()
    }
    wire.sync()
    wire.stream.uncork?.()
  }

  /** Only the store's own few statements are prepared. After a failure their names are used again. */
  #prepare (wire: Wire, text: string): string {
    const names = this.#namesByText
    if (names === null) return UNNAMED
    const known = names.get(text)
    if (known !== undefined) return known

    // Only the name is sent again, so it carries the statement's first word for whoever reads a trace of the connection.
    const name = `${this.#namePrefix}${names.size}_${text.split(' ', 1)[0]}`
    names.set(text, name)
    wire.close({ type: 'S', name })
    wire.parse({ name, text })
    return name
  }
}

/**
 * Returns a function that turns a value into what `pg` would send for it, and shares no memory with that value.
 * pg hands its own conversion to the connection with each query, so we submit one to a stand-in that keeps it.
 */
export function wireValueConverter (Query: QueryClass): (value: unknown) => WireValue {
  let convert!: (value: unknown) => WireValue
  new Query('SELECT $1', [null]).submit({
    bind: ({ valueMapper }: { valueMapper: typeof convert }) => { convert = valueMapper },
    stream: {},
    parsedStatements: {},
    submittedNamedStatements: {},
    parse: ignore,
    describe: ignore,
    execute: ignore,
    flush: ignore,
    sync: ignore
  })
  return value => {
    const converted = convert(value)
    return Buffer.isBuffer(converted) ? Buffer.from(converted) : converted
  }
}
