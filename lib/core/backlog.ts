const RETRY_INTERVAL_MS = 200
const RETRIES_PER_INTERVAL = 1000
const MAX_BYTES = 64 * 1024 * 1024
const BYTES_PER_ENTRY = 2048

export interface OwedWrite {
  /** Resolves to true once nothing more is owed. */
  send: () => Promise<boolean>
  giveUpAfterMs: number
  bytes: number
  /** Runs once, whether or not the write ever landed. */
  onEnd?: () => void
  /** Closing need not wait for it: it only guards against a call that may never arrive. */
  precaution?: boolean
}

interface Entry {
  write: OwedWrite
  deadlineMs: number
  sending: Promise<void> | null
}

/**
 * Writes that the store failed to take, retried in the background, by owner token. Dropping one is safe:
 * its lease lapses, and the key reads as abandoned.
 */
export class Backlog {
  readonly #entries = new Map<string, Entry>()
  #bytes = 0
  #timer: NodeJS.Timeout | null = null
  #closed = false

  add (token: string, write: OwedWrite): void {
    // However many claims time out, there is room left for answers.
    const maxBytes = write.precaution === true ? MAX_BYTES / 2 : MAX_BYTES
    if (this.#closed || this.#bytes + write.bytes > maxBytes) return write.onEnd?.()
    this.#bytes += write.bytes + BYTES_PER_ENTRY
    this.#entries.set(token, { write, deadlineMs: performance.now() + write.giveUpAfterMs, sending: null })
    this.#timer ??= setInterval(() => this.#retrySome(), RETRY_INTERVAL_MS).unref()
  }

  owes (token: string): boolean {
    return this.#entries.has(token)
  }

  get owesAnything (): boolean {
    for (const { write } of this.#entries.values()) if (write.precaution !== true) return true
    return false
  }

  /** Sends a token's write now. Never rejects. */
  async send (token: string): Promise<void> {
    const entry = this.#entries.get(token)
    if (entry === undefined) return
    entry.sending ??= entry.write.send().catch(() => false).then(landed => {
      entry.sending = null
      if (landed || performance.now() > entry.deadlineMs) this.#remove(token)
    })
    await entry.sending
  }

  async close (): Promise<void> {
    this.#closed = true
    await Promise.all([...this.#entries.keys()].slice(0, RETRIES_PER_INTERVAL).map(token => this.send(token)))
    for (const token of this.#entries.keys()) this.#remove(token)
  }

  #retrySome (): void {
    for (const [token, entry] of [...this.#entries].slice(0, RETRIES_PER_INTERVAL)) {
      // To the back of the line, so that every entry gets a turn.
      this.#entries.delete(token)
      this.#entries.set(token, entry)
      if (entry.sending === null) this.send(token)
    }
  }

  #remove (token: string): void {
    const entry = this.#entries.get(token)
    if (entry === undefined) return
    this.#entries.delete(token)
    this.#bytes -= entry.write.bytes + BYTES_PER_ENTRY
    entry.write.onEnd?.()
    if (this.#entries.size > 0 || this.#timer === null) return
    clearInterval(this.#timer)
    this.#timer = null
  }
}
