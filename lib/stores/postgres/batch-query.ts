import { hash } from 'node:crypto'
import type { QueryConfig } from '../../core/store.js'
import { DURABLE_COMMIT } from './durability.js'
import type { Template } from './statements.js'

type ColumnType = 'text' | 'bytea' | 'float8'

// An answer is stored as bytes because it may hold NUL, which a text column refuses.
const COLUMN_TYPES: Record<string, ColumnType> =
  { answer: 'bytea', leaseMs: 'float8', ttlMs: 'float8', answerTtlMs: 'float8', delayMs: 'float8' }
const TYPE_OIDS = { text: 25, bytea: 17, float8: 701 }
const HEADER_BYTES = 20
const NULL_LENGTH = -1

// The only row lock that a statement waits for is another insert of the same key. The store's own sessions have
// this limit already. On any other session, each statement sets it for its own transaction.
export const LOCK_TIMEOUT = '100ms'
const SET_LOCK_TIMEOUT = `set_config('lock_timeout', '${LOCK_TIMEOUT}', true)`

/** Returns the function that turns calls into a query. A single call gets a simpler plan, which starts faster. */
export function batchQuery<Call> (
  { name, members, sql }: Template<Call>, prepared: boolean
): (calls: Call[]) => QueryConfig {
  const columns = members.map((member, i) => ({ member, type: COLUMN_TYPES[member] ?? 'text', parameter: `$${i + 1}` }))

  const settings = prepared ? DURABLE_COMMIT : `${DURABLE_COMMIT} || ${SET_LOCK_TIMEOUT}`

  function statement (rows: string, isBatch: boolean): QueryConfig {
    // In a subquery, the settings are applied once instead of for each row.
    const text = sql(`(${rows} WHERE (${isBatch ? 'SELECT ' : ''}${settings}) IS NOT NULL) call`, isBatch)
    return prepared ? { text, name: `idempotency_${name}_${hash('sha256', text).slice(0, 16)}` } : { text }
  }
  const scalars = columns.map(({ member, type, parameter }) => `${parameter}::${type} AS "${member}"`)
  const one = statement(`SELECT ${scalars.join(', ')}, 1 AS n`, false)
  const arrays = columns.map(({ type, parameter }) => `${parameter}::${type}[]`)
  const many = statement(`SELECT * FROM unnest(${arrays.join(', ')})
    WITH ORDINALITY AS calls (${members.map(member => `"${member}"`).join(', ')}, n)`, true)

  return calls => {
    if (calls.length === 1) {
      const call = calls[0]!
      const values = columns.map(({ member, type }) =>
        type === 'bytea' ? Buffer.from(call[member] as string) : call[member])
      return { ...one, values }
    }
    return {
      ...many,
      values: columns.map(({ member, type }) => {
        const column = calls.map(call => call[member])
        return type === 'float8' ? numberArray(column as number[]) : textArray(TYPE_OIDS[type], column as string[])
      })
    }
  }
}

// pg sends a Buffer as it is, and Postgres's binary form of an array needs no escaping, hexadecimal or decimal.
// The header gives one dimension, no NULL bitmap, the element type, the length and the first index.
function newArray (elementOid: number, length: number, elementBytes: number): Buffer {
  const array = Buffer.allocUnsafe(HEADER_BYTES + 4 * length + elementBytes)
  let at = 0
  for (const word of [1, 0, elementOid, length, 1]) at = array.writeInt32BE(word, at)
  return array
}

function numberArray (numbers: Array<number | undefined>): Buffer {
  const array = newArray(TYPE_OIDS.float8, numbers.length, 8 * numbers.length)
  let at = HEADER_BYTES
  for (const number of numbers) {
    at = number === undefined ? array.writeInt32BE(NULL_LENGTH, at) : array.writeDoubleBE(number, array.writeInt32BE(8, at))
  }
  return array.subarray(0, at)
}

function textArray (elementOid: number, texts: string[]): Buffer {
  let bytes = 0
  // A short text gets room for its longest possible UTF-8, which is cheaper than measuring it.
  for (const text of texts) bytes += text.length < 256 ? 3 * text.length : Buffer.byteLength(text)
  const array = newArray(elementOid, texts.length, bytes)
  let at = HEADER_BYTES
  for (const text of texts) {
    const length = array.write(text, at + 4)
    at = array.writeInt32BE(length, at) + length
  }
  return array.subarray(0, at)
}
