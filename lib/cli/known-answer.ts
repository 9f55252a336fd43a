import { readFileSync } from 'node:fs'
import { JSON_TYPE, type KnownAnswer } from '../core/answer.js'
import { type Flags, wholeNumber } from './arguments.js'
import { UsageError } from './exit.js'

/** The answer that the flags of `settle` spell out. */
export function knownAnswerOf (flags: Flags): KnownAnswer {
  const statusCode = wholeNumber(flags, 'status')
  if (statusCode === undefined) throw new UsageError('settle needs --status')
  const headers = headersOf(flags.header ?? [])
  const body = bodyOf(flags)
  if (body === undefined || 'content-type' in headers) return { statusCode, headers, body }

  // The text is kept as it was written, since parsing would round a long number. Decoding drops a BOM.
  try {
    const text = new TextDecoder('utf-8', { fatal: true }).decode(body)
    JSON.parse(text)
    return { statusCode, headers: { ...headers, 'content-type': JSON_TYPE }, body: text }
  } catch {
    throw new UsageError('the body is not JSON in UTF-8. Correct it, or give its type with --header "Content-Type: ..."')
  }
}

function bodyOf ({ body, 'body-file': path }: Flags): Buffer | undefined {
  if (path === undefined) return body === undefined ? undefined : Buffer.from(body)
  if (body !== undefined) throw new UsageError('give --body or --body-file, not both')
  try {
    return readFileSync(path)
  } catch (error) {
    throw new UsageError(`cannot read --body-file: ${(error as Error).message}`)
  }
}

function headersOf (lines: string[]): Record<string, string | string[]> {
  const headers = new Map<string, string | string[]>()
  for (const line of lines) {
    const colon = line.indexOf(':')
    if (colon < 1) throw new UsageError('--header takes "Name: value"')
    const name = line.slice(0, colon).trim().toLowerCase()
    const value = line.slice(colon + 1).trim()
    headers.set(name, headers.has(name) ? [headers.get(name)!, value].flat() : value)
  }
  return Object.fromEntries(headers)
}
