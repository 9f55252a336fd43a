import { Misuse } from './errors.js'

/** Anything that would put different callers in one key space is an error: nothing, an object, NaN. */
export function checkScope (scope: unknown): string {
  if (typeof scope === 'string' && scope.trim() !== '') return scope
  if (Number.isSafeInteger(scope) || typeof scope === 'bigint') return String(scope)
  const found = scope === undefined || scope === null || typeof scope === 'string' ? 'nothing' : `a value of type ${typeof scope}`
  throw new Misuse(`"scope" must name the caller with text or an exact whole number, but gave ${found}`)
}
