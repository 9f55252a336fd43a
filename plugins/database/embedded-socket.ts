import { Duplex } from 'node:stream'
import type { EmbeddedThread } from './embedded-thread.js'

type Done = (error?: Error | null) => void

/** Connects `pg` to the embedded database in memory, so that there is no port for another process to reach. */
export class EmbeddedSocket extends Duplex {
  constructor (private readonly thread: EmbeddedThread) {
    super()
  }

  connect (): void {
    // Connections share PGlite's one session. We reset it, because the last one may have closed inside a transaction.
    this.thread.request('reset').then(() => this.destroyed || this.emit('connect'), error => this.destroy(error))
  }

  setNoDelay (): void {}
  ref (): void {}
  unref (): void {}
  override _read (): void {}

  /** `pg` writes whole protocol messages, which is what PGlite needs. */
  override _writev (writes: Array<{ chunk: Buffer }>, done: Done): void {
    this.thread.request(Buffer.concat(writes.map(write => write.chunk))).then(reply => {
      if (reply.length > 0) this.push(reply)
      done()
    }, done)
  }

  override _final (done: Done): void {
    this.push(null)
    done()
  }
}
