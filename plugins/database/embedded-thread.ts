import { Worker } from 'node:worker_threads'
import type { WorkerReply, WorkerRequest } from './embedded-worker.js'

const ENTRY = require.resolve('./embedded-worker.js')
// The demo and the tests run the TypeScript source, and on Node 20 a worker does not inherit their loader.
const LOADER = ENTRY.endsWith('.ts') ? `require(${JSON.stringify(require.resolve('tsx/cjs'))});` : ''

/**
 * One run of the embedded database, from opening its files to its close or crash. It has a thread of its own, so
 * that waiting for the disk does not block HTTP, and so that a crash frees its memory and files.
 */
export class EmbeddedThread {
  readonly opened: Promise<unknown>
  private readonly worker: Worker
  private failure: Error | undefined
  private pending: { resolve: (reply: Uint8Array) => void, reject: (error: Error) => void } | undefined
  private previous: Promise<unknown> = Promise.resolve()

  constructor (cluster: string) {
    let reason: string | undefined
    this.worker = new Worker(`${LOADER} require(${JSON.stringify(ENTRY)})`, { eval: true, workerData: cluster, execArgv: [] })
      .on('message', (reply: WorkerReply) => {
        if (typeof reply === 'string') reason ??= reply
        else this.pending?.resolve(reply)
      })
      .on('error', error => { reason ??= error.message })
      .on('exit', () => {
        this.failure = new Error(`the embedded database stopped${reason === undefined ? '' : `: ${reason}`}`)
        this.pending?.reject(this.failure)
      })
    this.opened = this.request('open')
  }

  get running (): boolean {
    return this.failure === undefined
  }

  /** Requests run one at a time, in order. */
  request (request: WorkerRequest): Promise<Uint8Array> {
    const reply = this.previous.then(() => new Promise<Uint8Array>((resolve, reject) => {
      if (this.failure) return reject(this.failure)
      this.pending = { resolve, reject }
      this.worker.postMessage(request)
    }))
    this.previous = reply.catch(() => {})
    return reply
  }

  async close (): Promise<void> {
    // Closing only saves the next start a recovery from the log, so it may fail, as it does on a full disk.
    await this.request('close').catch(() => {})
    await this.worker.terminate()
  }
}
