import type { Command, Flags } from './arguments.js'
import { UsageError } from './exit.js'

export interface Target {
  kind: 'postgres' | 'redis'
  url: string
}

const KINDS = {
  postgres: { variable: 'DATABASE_URL', scheme: /^postgres(ql)?:\/\//i, foreignFlags: ['prefix', 'cluster'] },
  redis: { variable: 'REDIS_URL', scheme: /^rediss?:\/\//i, foreignFlags: ['table', 'schema'] }
} satisfies Record<Target['kind'], { variable: string, scheme: RegExp, foreignFlags: Array<keyof Flags> }>

/** Which store a command is for. It never guesses between two, as a key would look missing in the wrong one. */
export function targetOf ({ name, flags }: Command, env: NodeJS.ProcessEnv): Target {
  const chosen = name === 'migrate'
    ? 'postgres'
    : flags.store ?? ((flags.url === undefined && env.IDEMPOTENCY_STORE) || undefined)
  const kinds = (Object.keys(KINDS) as Array<Target['kind']>)
    .filter(kind => chosen === undefined || chosen.toLowerCase() === kind)
  if (kinds.length === 0) throw new UsageError('--store, or IDEMPOTENCY_STORE, must be postgres or redis')

  const [target, other] = kinds.map(kind => ({ kind, url: (flags.url ?? env[KINDS[kind].variable] ?? '').trim() }))
    .filter(({ kind, url }) => KINDS[kind].scheme.test(url))
  if (target === undefined) {
    const variables = kinds.map(kind => KINDS[kind].variable).join(' or ')
    const schemes = kinds.map(kind => `${kind}://`).join(' or ')
    throw new UsageError(`${name} needs a ${schemes} URL, in --url or else in ${variables}`)
  }
  if (other !== undefined) {
    throw new UsageError('DATABASE_URL and REDIS_URL are both set; choose with --store postgres or --store redis')
  }

  const foreign = KINDS[target.kind].foreignFlags.find(flag => flags[flag] !== undefined)
  if (foreign !== undefined) throw new UsageError(`--${foreign} does not apply to ${target.kind}`)
  return { ...target, url: target.url.replace(/^\w+/, scheme => scheme.toLowerCase()) }
}
