import { Duplex } from 'node:stream'
import { setImmediate as nextTurn } from 'node:timers/promises'
import type { PGlite } from '@electric-sql/pglite'

type Done = (error?: Error | null) => void

/** What `pg` takes for a socket, joined straight to PGlite: there is no port or socket file for others to reach. */
export class EmbeddedSocket extends Duplex {
  constructor (private readonly db: PGlite) {
    super()
  }

  connect (): void {
    // Connections share PGlite's one session, and the last may have been cut in mid-transaction.
    this.db.exec('ROLLBACK').then(() => this.emit('connect'), error => this.destroy(error))
  }

  setNoDelay (): void {}
  ref (): void {}
  unref (): void {}
  override _read (): void {}

  /** `pg` writes whole protocol messages, which is what PGlite needs. */
  override _writev (writes: Array<{ chunk: Buffer }>, done: Done): void {
    this.exchange(Buffer.concat(writes.map(write => write.chunk))).then(() => done(), done)
  }

  override _final (done: Done): void {
    this.push(null)
    done()
  }

  private async exchange (messages: Buffer): Promise<void> {
    // PGlite computes synchronously. Without this turn, a busy pool would keep timers and sockets waiting.
    await nextTurn()
    if (this.destroyed) return
    const reply = await this.db.runExclusive(() => this.db.execProtocolRaw(messages))
    if (reply.length > 0) this.push(reply)
  }
}
