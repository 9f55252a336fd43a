import {
  aBoolean, aFunction, anInteger, anyValue, aString, checkOptions, MAX_TIMER_MS, type Rule
} from '../core/check-options.js'
import { Keyring } from '../core/encryption.js'
import { InvalidOption } from '../core/errors.js'
import { aSyncFunction, type Policy, POLICY_RULES, policyOf } from '../core/policy.js'
import type { IdempotencyOptions, IdempotencyRouteOptions } from './types.js'

/** A route's options with every default filled in. */
export type RouteSettings = Policy & IdempotencyRouteOptions & {
  required: boolean
  header: string
  /** `header` as it is spelled in `request.headers`. */
  lowerCaseHeader: string
  replayHeader: string
}

export interface PluginSettings {
  store: IdempotencyOptions['store']
  methods: Set<string>
  timeoutMs: number
  keyring: Keyring | undefined
  routeDefaults: IdempotencyRouteOptions
}

const STORE_METHODS = ['claim', 'read', 'takeOver', 'renew', 'append', 'complete', 'release', 'listLapsed']

// `register` hands these to every plugin. They apply only to one that has a scope of its own, which this one does not.
const REGISTER_OPTIONS = ['prefix', 'logLevel', 'logSerializers']

const aHeaderName = aString(/^[\w!#$%&'*+.^`|~-]+$/, 'a header name')

/** The options that the plugin and a route both take. */
const SHARED_RULES: Record<Exclude<keyof IdempotencyRouteOptions, 'resume'>, Rule> = {
  ...POLICY_RULES,
  required: aBoolean,
  scope: aFunction,
  previouslyUnscoped: aBoolean,
  authenticatedBeforeHandler: aBoolean,
  key: aFunction,
  fingerprint: aFunction,
  header: aHeaderName,
  replayHeader: aHeaderName,
  errorResponse: aSyncFunction
}

const aStore: Rule = {
  expected: `'postgres', 'redis', 'memory', or a store with the methods ${STORE_METHODS.join(', ')}`,
  accepts: value => value === 'postgres' || value === 'redis' || value === 'memory' ||
    STORE_METHODS.every(method => typeof Object(value)[method] === 'function')
}

export function pluginSettings (options: IdempotencyOptions, supportedMethods: readonly string[]): PluginSettings {
  const someMethods: Rule = {
    expected: `an array of methods among ${supportedMethods.join(', ')}`,
    accepts: value => Array.isArray(value) && value.every(method => supportedMethods.includes(String(method).toUpperCase()))
  }
  const rules = { store: aStore, methods: someMethods, timeoutMs: anInteger(1, MAX_TIMER_MS), ...SHARED_RULES }
  // `Keyring` checks the encryption keys, because a rule that fails would show the value in its message.
  const { store, methods = ['POST', 'PATCH'], timeoutMs = 2000, encryptionKeys, ...routeDefaults } =
    checkOptions('the plugin options', options, { ...rules, encryptionKeys: anyValue }, REGISTER_OPTIONS)
  const keyring = encryptionKeys === undefined ? undefined : new Keyring(encryptionKeys)
  return { store, methods: new Set(methods.map(method => method.toUpperCase())), timeoutMs, keyring, routeDefaults }
}

export function routeSettings (name: string, own: IdempotencyRouteOptions | true, plugin: PluginSettings): RouteSettings {
  const overrides: IdempotencyRouteOptions = own === true
    ? {}
    : checkOptions(`config.idempotency of ${name}`, own, { ...SHARED_RULES, resume: aFunction })
  const options = { ...plugin.routeDefaults, ...overrides }
  if (overrides.resume !== undefined) {
    if (overrides.onAbandoned === 'refuse') {
      throw new InvalidOption(`"resume" on ${name} cannot go with onAbandoned: 'refuse'`)
    }
    options.onAbandoned = 'rerun'
  }
  const { required = true, header = 'Idempotency-Key', replayHeader = 'Idempotent-Replayed' } = options
  const { scope, previouslyUnscoped, authenticatedBeforeHandler, key, fingerprint, errorResponse, resume } = options
  const caller = { scope, previouslyUnscoped, authenticatedBeforeHandler }
  const headers = { header, lowerCaseHeader: header.toLowerCase(), replayHeader }
  // Every route's settings get the same members in the same order, which keeps reading them fast.
  return { ...policyOf(options), required, ...headers, ...caller, key, fingerprint, errorResponse, resume }
}
