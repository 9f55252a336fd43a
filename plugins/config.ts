import { BlockList, isIPv6 } from 'node:net'
import { Type, type Static } from '@sinclair/typebox'
import { envSchema } from 'env-schema'
import { parseEncryptionKeys } from '../lib/index.js'

/** A mistake that whoever starts the service can put right. Its message names the variable. */
export class ConfigError extends Error {}

const DAY_MS = 86_400_000

const oneOf = <const T extends string>(values: T[], fallback: T) => Type.Unsafe<T>({ type: 'string', enum: values, default: fallback })

const Environment = Type.Object({
  PORT: Type.Integer({ minimum: 0, maximum: 65535, default: 3000 }),
  HOST: Type.String({ default: '127.0.0.1' }),
  LOG_LEVEL: oneOf(['fatal', 'error', 'warn', 'info', 'debug', 'trace', 'silent'], 'info'),
  DATABASE_URL: Type.Optional(Type.String({ pattern: '^postgres(ql)?://' })),
  DATABASE_POOL_SIZE: Type.Integer({ minimum: 1, maximum: 1000, default: 10 }),
  DATA_DIR: Type.String({ default: './data' }),
  IDEMPOTENCY_STORE: oneOf(['postgres', 'redis'], 'postgres'),
  REDIS_URL: Type.Optional(Type.String({ pattern: '^rediss?://' })),
  IDEMPOTENCY_TTL_MS: Type.Integer({ minimum: 1, maximum: 365 * DAY_MS, default: DAY_MS }),
  IDEMPOTENCY_LEASE_MS: Type.Integer({ minimum: 100, maximum: 300_000, default: 10_000 }),
  IDEMPOTENCY_WAIT_MS: Type.Optional(Type.Integer({ minimum: 0, maximum: 300_000 })),
  IDEMPOTENCY_ENCRYPTION_KEYS: Type.Optional(Type.String()),
  API_KEYS: Type.Optional(Type.String()),
  ALLOW_ANONYMOUS: Type.Boolean({ default: false })
})

export interface ApiKey {
  account: string
  secret: string
}

export type Config = Omit<Static<typeof Environment>, 'API_KEYS' | 'IDEMPOTENCY_ENCRYPTION_KEYS'> & {
  API_KEYS: ApiKey[]
  IDEMPOTENCY_ENCRYPTION_KEYS: Buffer[] | undefined
}

export function loadConfig (variables: NodeJS.ProcessEnv): Config {
  const env = validate(variables)
  const config = {
    ...env,
    API_KEYS: env.API_KEYS === undefined ? [] : parseApiKeys(env.API_KEYS),
    IDEMPOTENCY_ENCRYPTION_KEYS: encryptionKeysIn(env.IDEMPOTENCY_ENCRYPTION_KEYS)
  }

  if (config.IDEMPOTENCY_STORE === 'redis' && config.REDIS_URL === undefined) {
    throw new ConfigError('REDIS_URL must be set when IDEMPOTENCY_STORE is redis')
  }
  if (config.API_KEYS.length === 0 && !config.ALLOW_ANONYMOUS && !isLoopback(config.HOST)) {
    throw new ConfigError(`HOST=${config.HOST} would let anyone on the network make payments. Set API_KEYS, or ALLOW_ANONYMOUS=true`)
  }
  return config
}

/** The variable to name when the database cannot be used. */
export const databaseVariable = (config: Config): string => config.DATABASE_URL === undefined ? 'DATA_DIR' : 'DATABASE_URL'

function validate (variables: NodeJS.ProcessEnv): Static<typeof Environment> {
  // Compose and CI systems pass an unset variable as an empty one.
  const data = Object.fromEntries(Object.entries(variables).map(([name, value]) => [name, value?.trim()]).filter(([, value]) => value))
  try {
    return envSchema({
      schema: Environment,
      data,
      env: false,
      ajv: {
        customOptions (ajv) {
          // Otherwise Ajv coerces "Infinity" and then skips the bounds.
          ajv.opts.strictNumbers = false
          return ajv
        }
      }
    })
  } catch (error) {
    const { errors } = error as { errors: Array<{ instancePath: string, message: string, params: { allowedValues?: string[] } }> }
    throw new ConfigError(errors.map(({ instancePath, message, params }) =>
      `${instancePath.slice(1)} ${params.allowedValues ? `must be one of ${params.allowedValues.join(', ')}` : message}`
    ).join('\n'))
  }
}

/** Errors give an entry's position, never its text, which holds a secret. */
function parseApiKeys (list: string): ApiKey[] {
  const keys: ApiKey[] = []
  for (const entry of list.split(',')) {
    const where = `API_KEYS entry ${keys.length + 1}`
    const [, account, secret] = /^([\w.@-]{1,64})\s*:\s*([!-~]+)$/.exec(entry.trim()) ?? []
    if (account === undefined || secret === undefined) {
      throw new ConfigError(`${where} must be account:secret, with an account of up to 64 letters, digits and _.@- and a secret of printable ASCII without spaces`)
    }
    if (keys.some(key => key.secret === secret)) throw new ConfigError(`${where} repeats an earlier secret`)
    keys.push({ account, secret })
  }
  return keys
}

function encryptionKeysIn (list: string | undefined): Buffer[] | undefined {
  try {
    return list === undefined ? undefined : parseEncryptionKeys(list)
  } catch (error) {
    throw new ConfigError(`IDEMPOTENCY_ENCRYPTION_KEYS is not valid: ${(error as Error).message}`)
  }
}

function isLoopback (host: string): boolean {
  const loopback = new BlockList()
  loopback.addSubnet('127.0.0.0', 8)
  loopback.addAddress('::1', 'ipv6')
  return host.toLowerCase() === 'localhost' || loopback.check(host, isIPv6(host) ? 'ipv6' : 'ipv4')
}
