import { StoreError } from '../../core/errors.js'
import type { StoredRecord } from '../../core/store.js'
import { AGAIN, Batcher, type BatchResult, MAX_REPLY_BYTES, NO_ROOM } from '../batcher.js'
import type { Connection } from './connection.js'
import type { Replicas } from './replicas.js'
import { BATCH_SCRIPT, type BatchReply, type Call, type Reply, scriptArguments } from './script.js'

export type Result = boolean | number | StoredRecord | null

const MAX_BATCH_CALLS = 256
// Each script of a batch may return its share of the reply limit, which this keeps at 64 KiB or more.
const MAX_BATCH_SCRIPTS = 32

/** Redis gives these errors before a script has written anything. */
const REFUSAL =
  /^(ASK|BUSY|CLUSTERDOWN|CROSSSLOT|LOADING|MASTERDOWN|MISCONF|MOVED|NOPERM|NOREPLICAS|OOM|READONLY|TRYAGAIN) /

/** What the scripts of one batch have returned. */
interface Progress {
  results: Array<BatchResult<Result>>
  /** The place of the last script among the connection's commands. */
  position: number
  /** The most replicas that any of the scripts saw, or null if none of them looked. */
  connected: number | null
}

/** Sends calls in batches to one server that holds keys, and answers them once its replicas have them. */
export class Primary {
  readonly connection: Connection
  readonly batcher: Batcher<Call, Result>
  /** Null when durability is unchecked. */
  readonly #replicas: Replicas | null
  readonly #indexKey: string | undefined
  #enforcesSlots: boolean

  constructor (
    connection: Connection, replicas: Replicas | null, enforcesSlots: boolean, timeoutMs: number, indexKey?: string
  ) {
    this.connection = connection
    this.#replicas = replicas
    this.#indexKey = indexKey
    this.#enforcesSlots = enforcesSlots
    const maxBatchCalls = (): number => this.#enforcesSlots ? MAX_BATCH_SCRIPTS : MAX_BATCH_CALLS
    this.batcher = new Batcher({
      lanes: 8,
      eagerCalls: 32,
      get maxBatchCalls () { return maxBatchCalls() },
      timeoutMs,
      recordOf: call => call.key,
      send: calls => this.#send(calls)
    })
  }

  /** Connects if need be, and brings the count of replicas up to date. */
  async refresh (): Promise<void> {
    await this.connection.connect()
    await this.#replicas?.refresh()
  }

  async #send (calls: Call[]): Promise<Array<BatchResult<Result>>> {
    const { connection } = this
    const replicas = this.#replicas
    if (!connection.isReady || replicas?.isCurrent === false) await this.refresh()

    const { epoch } = connection
    const progress: Progress = { results: new Array(calls.length), position: 0, connected: null }
    if (this.#enforcesSlots) {
      // A script's keys must share a slot, so each call is a script. The first has no limit, so that every batch advances.
      const share = Math.floor(MAX_REPLY_BYTES / calls.length)
      await Promise.all(connection.corked(() =>
        calls.map((call, i) => this.#run([call], i, i === 0 ? 0 : share, progress))))
    } else {
      await this.#run(calls, 0, 0, progress)
    }

    const { results, position, connected } = progress
    if (replicas === null || (connected ?? 0) + replicas.expected === 0) return results
    const mustWait = (i: number): boolean => needsReplicas(calls[i]!, results[i]!)
    try {
      if (calls.some((_, i) => mustWait(i))) await replicas.confirm(epoch, position, connected)
      return results
    } catch (error) {
      const { message } = error as Error
      return results.map((result, i) => mustWait(i) ? new StoreError(message, mayHaveWritten(calls[i]!, result)) : result)
    }
  }

  /** Runs `calls` as one script, and puts their results into `progress` from index `first` on. */
  async #run (calls: Call[], first: number, maxRecordBytes: number, progress: Progress): Promise<void> {
    const args = scriptArguments(calls, this.#replicas?.expectedByNextScript() ?? null, maxRecordBytes, this.#indexKey)
    try {
      const { reply, position } = await this.connection.evaluate<BatchReply>(BATCH_SCRIPT, args, calls[0]!.asking)
      const connected = reply[0]
      progress.position = Math.max(progress.position, position)
      if (connected !== null) progress.connected = Math.max(progress.connected ?? 0, connected)
      for (let i = 0; i < calls.length; i++) {
        progress.results[first + i] = i + 1 < reply.length ? toResult(calls[i]!, reply[i + 1] as Reply) : NO_ROOM
      }
    } catch (error) {
      progress.results.fill(this.#onFailure(error as Error, calls), first, first + calls.length)
    }
  }

  #onFailure ({ message }: Error, calls: Call[]): BatchResult<Result> {
    // Some managed services enforce slots behind a single endpoint.
    if (message.includes('CROSSSLOT') && calls.length > 1) {
      this.#enforcesSlots = true
      return AGAIN
    }
    // The server has become a replica, and its address may by now lead to the new primary.
    if (message.startsWith('READONLY')) this.connection.drop()
    return new StoreError(message, !REFUSAL.test(message))
  }
}

/**
 * Reads wait too, or a retry could be given an answer that a failover then loses. Renewals do not, so that
 * running requests keep their keys while a replica is missing.
 */
function needsReplicas ({ name }: Call, result: BatchResult<Result>): boolean {
  return name !== 'renew' && name !== 'lapsed' && typeof result !== 'symbol' && !(result instanceof StoreError)
}

function mayHaveWritten ({ name }: Call, result: BatchResult<Result>): boolean {
  return name === 'claim' ? result === null : name !== 'read'
}

function toResult ({ name }: Call, reply: Reply): BatchResult<Result> {
  if (reply === null) return null
  if (typeof reply === 'number') return name === 'lapsed' ? reply : reply === 1
  if (typeof reply === 'object' && reply.length === 1) return new StoreError(reply[0], false)

  const text = typeof reply === 'string' ? reply : reply[0]
  const headEnd = text.indexOf('\n')
  const rest = text.slice(headEnd + 1)
  if (headEnd !== -1 && text.startsWith('done ')) {
    return { finished: true, fingerprint: text.slice('done '.length, headEnd), answer: rest }
  }

  const [, token, , fingerprint] = text.slice(0, headEnd).split(' ')
  if (typeof reply === 'string' || token === undefined || fingerprint === undefined) {
    return new StoreError('the key holds something that is not an idempotency record', false)
  }
  return { finished: false, fingerprint, token, lapsed: reply[1] === 1, journal: rest }
}
