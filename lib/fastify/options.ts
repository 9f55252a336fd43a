import { types } from 'node:util'
import { aBoolean, aFunction, anInteger, aString, checkOptions, MAX_TIMER_MS, type Rule } from '../core/check-options.js'
import type { Policy } from '../core/operation.js'
import type { IdempotencyOptions, IdempotencyRouteOptions } from './types.js'

type Callbacks = 'scope' | 'key' | 'fingerprint' | 'errorResponse'

/** A route's options with every default filled in. */
export type Settings = Policy & Required<Omit<IdempotencyRouteOptions, Callbacks>> & Pick<IdempotencyRouteOptions, Callbacks>

export interface PluginSettings {
  store: IdempotencyOptions['store']
  methods: Set<string>
  timeoutMs: number
  routeDefaults: IdempotencyRouteOptions
}

const DAY_MS = 24 * 60 * 60 * 1000
const STORE_METHODS = ['claim', 'read', 'takeOver', 'renew', 'append', 'complete', 'release', 'listLapsed']
// Each of these tells the client to come back, with other credentials or at another time.
const NOT_FINAL = new Set([401, 403, 408, 409, 425, 429])

const aSyncFunction: Rule = { expected: 'a function that is not async', accepts: value => aFunction.accepts(value) && !types.isAsyncFunction(value) }

const ROUTE_RULES: Record<keyof IdempotencyRouteOptions, Rule> = {
  required: aBoolean,
  ttlMs: anInteger(1, 3650 * DAY_MS),
  leaseMs: anInteger(1, MAX_TIMER_MS),
  maxProcessingMs: anInteger(1, MAX_TIMER_MS),
  waitMs: anInteger(0, MAX_TIMER_MS),
  scope: aFunction,
  key: aFunction,
  fingerprint: aFunction,
  shouldStore: aSyncFunction,
  transactional: aBoolean,
  onAbandoned: aString(/^(refuse|rerun)$/, "'refuse' or 'rerun'"),
  // In hexadecimal, as Postgres sends it, an answer must still fit in a JavaScript string.
  maxResponseBytes: anInteger(0, 128 * 1024 * 1024),
  replayHeader: aString(/^[\w!#$%&'*+.^`|~-]+$/, 'a header name'),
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
  const { store, methods = ['POST', 'PATCH'], timeoutMs = 2000, ...routeDefaults } =
    checkOptions('the plugin options', options, { store: aStore, methods: someMethods, timeoutMs: anInteger(1, MAX_TIMER_MS), ...ROUTE_RULES })
  return { store, methods: new Set(methods.map(method => method.toUpperCase())), timeoutMs, routeDefaults }
}

export function checkRouteOptions (route: string, options: IdempotencyRouteOptions | true): IdempotencyRouteOptions {
  return options === true ? {} : checkOptions(`config.idempotency of ${route}`, options, ROUTE_RULES)
}

export function withDefaults (options: IdempotencyRouteOptions): Settings {
  const transactional = options.transactional ?? false
  return {
    required: options.required ?? true,
    ttlMs: options.ttlMs ?? DAY_MS,
    leaseMs: options.leaseMs ?? 10_000,
    maxProcessingMs: options.maxProcessingMs ?? 300_000,
    waitMs: options.waitMs ?? (transactional ? 15_000 : 0),
    scope: options.scope,
    key: options.key,
    fingerprint: options.fingerprint,
    shouldStore: options.shouldStore ?? isFinal,
    transactional,
    onAbandoned: options.onAbandoned ?? (transactional ? 'rerun' : 'refuse'),
    maxResponseBytes: options.maxResponseBytes ?? 1024 * 1024,
    replayHeader: options.replayHeader ?? 'Idempotent-Replayed',
    errorResponse: options.errorResponse
  }
}

function isFinal (statusCode: number): boolean {
  return statusCode < 500 && !NOT_FINAL.has(statusCode)
}
