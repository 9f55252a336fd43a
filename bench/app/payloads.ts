// Payloads of a given size. Names are unsorted and values look random, so sorting and compression get no easy ride.
import { createHash } from 'node:crypto'

const MAX_DEPTH = 30

export function noise (bytes: number): Buffer {
  return createHash('shake128', { outputLength: bytes }).digest()
}

/** As many copies of a template as fit, with every `?` replaced by eight random characters. */
function fill (bytes: number, template: string, separator: string): string {
  const words = noise(bytes * 2).toString('base64url')
  let used = 0
  const next = () => template.replaceAll('?', () => words.slice(8 * used, 8 * ++used))
  const count = Math.floor(bytes / (next().length + separator.length))
  return Array.from({ length: count }, next).join(separator)
}

export const wideJson = (bytes: number): string => `{${fill(bytes - 1, '"?":"?"', ',')}}`

export const form = (bytes: number): string => fill(bytes, '?=?', '&')

/** Names repeat from level to level, as in real documents. */
export function deepJson (bytes: number): string {
  const [open, close] = ['{"z":"?","a":', '}']
  const depth = Math.min(MAX_DEPTH, Math.floor(bytes / 24))
  return `[${fill(bytes - 1, `${open.repeat(depth)}1${close.repeat(depth)}`, ',')}]`
}
