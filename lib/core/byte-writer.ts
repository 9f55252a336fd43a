const QUOTE = 0x22
const BACKSLASH = 0x5c
// Past this, a native call is quicker than a loop.
const SHORT_TEXT = 96
const MAX_BYTES_PER_UNIT = 3

/** Collects UTF-8 in one buffer. Joining a large body's many small strings would take several times as long. */
export class ByteWriter {
  readonly #initial: Buffer
  #buffer: Buffer
  #length = 0

  constructor (capacity: number) {
    this.#initial = this.#buffer = Buffer.allocUnsafe(capacity)
  }

  /** Empties the writer. What it returns is valid until the next write. */
  take (): Uint8Array {
    const bytes = new Uint8Array(this.#buffer.buffer, this.#buffer.byteOffset, this.#length)
    this.#buffer = this.#initial
    this.#length = 0
    return bytes
  }

  byte (code: number): void {
    this.#reserve(1)[this.#length++] = code
  }

  bytes (bytes: Uint8Array): void {
    this.#reserve(bytes.length).set(bytes, this.#length)
    this.#length += bytes.length
  }

  text (text: string): void {
    const buffer = this.#reserve(text.length * MAX_BYTES_PER_UNIT)
    let at = this.#length
    let i = 0
    if (text.length <= SHORT_TEXT) {
      for (; i < text.length && text.charCodeAt(i) < 0x80; i++) buffer[at++] = text.charCodeAt(i)
    }
    this.#length = i === text.length ? at : this.#length + buffer.write(text, this.#length)
  }

  /** Writes what `JSON.stringify` would, and leaves it any text that is long, or has escapes or surrogates. */
  quoted (text: string): void {
    if (text.length > SHORT_TEXT) return this.text(JSON.stringify(text))
    const buffer = this.#reserve(text.length * MAX_BYTES_PER_UNIT + 2)
    let at = this.#length
    buffer[at++] = QUOTE
    for (let i = 0; i < text.length; i++) {
      const code = text.charCodeAt(i)
      if (code < 0x20 || code === QUOTE || code === BACKSLASH || code >= 0xd800) return this.text(JSON.stringify(text))
      if (code < 0x80) {
        buffer[at++] = code
        continue
      }
      if (code < 0x800) {
        buffer[at++] = 0xc0 | code >> 6
      } else {
        buffer[at++] = 0xe0 | code >> 12
        buffer[at++] = 0x80 | code >> 6 & 0x3f
      }
      buffer[at++] = 0x80 | code & 0x3f
    }
    buffer[at++] = QUOTE
    this.#length = at
  }

  #reserve (bytes: number): Buffer {
    if (this.#length + bytes > this.#buffer.length) {
      const larger = Buffer.allocUnsafe(Math.max(this.#length + bytes, 2 * this.#buffer.length))
      this.#buffer.copy(larger, 0, 0, this.#length)
      this.#buffer = larger
    }
    return this.#buffer
  }
}
