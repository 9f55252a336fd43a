import { Readable } from 'node:stream'
import type { FastifyReply } from 'fastify'
import { CONNECTION_HEADERS } from '../core/answer.js'

export type AnyStream = NodeJS.ReadableStream | ReadableStream

export function isEventStream (contentType: string | undefined): boolean {
  return /^\s*text\/event-stream\s*(?:;|$)/i.test(contentType ?? '')
}

export function isResponse (payload: unknown): payload is Response {
  return typeof payload === 'object' && Object.prototype.toString.call(payload) === '[object Response]'
}

export function isStream (payload: unknown): payload is AnyStream {
  if (typeof payload !== 'object' || payload === null) return false
  const { pipe, getReader } = payload as Partial<Readable & ReadableStream>
  return typeof pipe === 'function' || typeof getReader === 'function'
}

/** Stops a stream's error from ending the process while nothing reads the stream. Its reader still gets the error. */
export function deferErrors<Payload> (payload: Payload): Payload {
  if (isStream(payload) && 'on' in payload) payload.on('error', () => {})
  return payload
}

/** Fastify applies a `Response`'s status and headers only after `onSend`, which is too late to store them. */
export function unwrapResponse (response: Response, reply: FastifyReply): ReadableStream | null {
  reply.code(response.status)
  for (const [name, value] of response.headers) if (!CONNECTION_HEADERS.has(name)) reply.header(name, value)
  return response.body
}

/**
 * Reads a stream into a Buffer. Past `maxBytes`, or once `signal` aborts, it resolves to a stream of all the bytes.
 * If `onChunk` is given, it gets each chunk as it is read, and that stream has only the bytes that it did not get.
 */
export async function readUpTo (
  source: AnyStream, maxBytes: number, signal: AbortSignal, onChunk?: (chunk: Buffer) => void
): Promise<Buffer | Readable> {
  const stream = toReadable(source)
  const iterator = stream[Symbol.asyncIterator]() as AsyncIterator<string | Uint8Array>
  const chunks: Buffer[] = []
  let next = iterator.next()
  let bytes = 0
  let wake: ((aborted: null) => void) | undefined
  signal.addEventListener('abort', () => wake?.(null), { once: true })

  while (bytes <= maxBytes && !signal.aborted) {
    const result = await new Promise<IteratorResult<string | Uint8Array> | null>((resolve, reject) => {
      wake = resolve
      next.then(resolve, reject)
    })
    if (result === null) break
    if (result.done === true) return Buffer.concat(chunks)
    // The chunk is copied, because a source may reuse its buffer.
    const chunk = Buffer.from(result.value)
    chunks.push(chunk)
    onChunk?.(chunk)
    bytes += chunk.length
    next = iterator.next()
  }

  // Whoever reads the rest gets its error. Until then it must not count as unhandled.
  next.catch(() => {})
  async function * whole (): AsyncGenerator<string | Uint8Array> {
    const read = chunks.splice(0)
    if (onChunk === undefined) yield Buffer.concat(read)
    for (let result = await next; result.done !== true; result = await iterator.next()) yield result.value
  }
  const rest = Readable.from(whole(), { objectMode: false })
  // The generator cannot end while it waits for the source, so the source is ended first.
  const destroy = rest._destroy.bind(rest)
  rest._destroy = (error, callback) => {
    stream.destroy()
    destroy(error, callback)
  }
  return rest
}

function toReadable (source: AnyStream): Readable {
  if (source instanceof Readable) return source
  if ('getReader' in source) return Readable.fromWeb(source)
  return Symbol.asyncIterator in source ? Readable.from(source) : new Readable().wrap(source)
}
