import { inspect } from 'node:util'
import { InvalidOption } from './errors.js'

export interface Rule {
  expected: string
  accepts: (value: unknown) => boolean
}

export const MAX_TIMER_MS = 2 ** 31 - 1

/** For an option that is checked somewhere else. */
export const anyValue: Rule = { expected: 'any value', accepts: () => true }
export const aBoolean: Rule = { expected: 'true or false', accepts: value => typeof value === 'boolean' }
export const aFunction: Rule = { expected: 'a function', accepts: value => typeof value === 'function' }

export function anInteger (min: number, max: number = Number.MAX_SAFE_INTEGER): Rule {
  return {
    expected: `a whole number from ${min} to ${max}`,
    accepts: value => typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max
  }
}

export function aString (pattern: RegExp, expected: string): Rule {
  return { expected, accepts: value => typeof value === 'string' && pattern.test(value) }
}

/** Returns the options that are set and not `ignored`. Throws on the first that is unknown or breaks its rule. */
export function checkOptions<Options extends object> (
  where: string, options: Options, rules: Record<keyof Options, Rule>, ignored: readonly string[] = []
): Options {
  if (typeof options !== 'object' || options === null || Array.isArray(options)) {
    throw new InvalidOption(`${where} must be an object, not ${describe(options)}`)
  }
  const given = Object.entries(options).filter(([name, value]) => value !== undefined && !ignored.includes(name))
  for (const [name, value] of given) {
    if (!Object.hasOwn(rules, name)) {
      const known = Object.keys(rules).join(', ')
      throw new InvalidOption(`unknown option "${name}" in ${where}; the options there are ${known}`)
    }
    const { accepts, expected } = rules[name as keyof Options]
    if (!accepts(value)) throw new InvalidOption(`"${name}" in ${where} must be ${expected}, not ${describe(value)}`)
  }
  return Object.fromEntries(given) as Options
}

// Objects are not opened, and URLs not shown: a client or an address passed by mistake holds a password.
function describe (value: unknown): string {
  return typeof value === 'string' && value.includes('://') ? 'a URL' : inspect(value, { depth: -1, maxStringLength: 40 })
}
