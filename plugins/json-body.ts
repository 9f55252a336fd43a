import fp from 'fastify-plugin'
import { isSafeNumber, parse } from 'lossless-json'
import { invalidRequest } from './problems.js'

// JSON is UTF-8 whatever `charset` says (RFC 8259, section 11). The decoder drops a BOM.
const utf8 = new TextDecoder('utf-8', { fatal: true })

function decode (bytes: Buffer): string {
  try {
    return utf8.decode(bytes)
  } catch {
    throw invalidRequest('The body is not valid UTF-8. Encode the JSON as UTF-8.')
  }
}

/** JSON.parse would round 1.0000000000000001 to 1. We give NaN instead, so that validation refuses the member by name. */
const parseNumber = (digits: string): number => isSafeNumber(digits) ? Number(digits) : NaN

function parseJson (text: string): unknown {
  try {
    return parse(text, null, parseNumber)
  } catch (error) {
    if (error instanceof SyntaxError) throw invalidRequest(`The body is not valid JSON: ${error.message}.`)
    throw invalidRequest('The body is nested too deeply.')
  }
}

/** Fastify's JSON parser rounds numbers, replaces invalid bytes and drops a repeated member. This one refuses them. */
export default fp(async app => {
  app.removeAllContentTypeParsers()
  app.addContentTypeParser('application/json', { parseAs: 'buffer' }, async (_request: unknown, bytes: Buffer) => {
    return parseJson(decode(bytes))
  })
}, { name: 'json-body' })
