import type { FastifyRequest } from 'fastify'
import type { Operator } from '../core/operator.js'
import type { StepFunction } from '../core/steps.js'
import type { IdempotencyStore, Transaction } from '../core/store.js'
import type { Problem } from './problems.js'

type Awaitable<Value> = Value | Promise<Value>
type Identifier = string | number | bigint

/** What a route's `config.idempotency` may override. */
export interface IdempotencyRouteOptions {
  /** With false, a request without a key runs unprotected. Default: true. */
  required?: boolean
  /** How long an answer is kept. Default: 24 h. */
  ttlMs?: number
  /** How long a silent owner keeps a key. It is renewed while the handler runs. Default: 10 s. */
  leaseMs?: number
  /** After this the lease is no longer renewed, and `signal` aborts. Default: 5 min. */
  maxProcessingMs?: number
  /** How long a duplicate waits for the first answer before it gets 409. Default: 0, or 15 s on a transactional route. */
  waitMs?: number
  /** Who the caller is. It runs after the route's authentication. */
  scope? (request: FastifyRequest): Awaitable<Identifier | null | undefined>
  /** Where the key comes from, instead of the `Idempotency-Key` header. It runs after validation. */
  key? (request: FastifyRequest): Awaitable<Identifier | null | undefined>
  /** The value to hash in the body's place. */
  fingerprint? (request: FastifyRequest): unknown
  /** An answer that is not stored releases the key. Default: below 500, except 401, 403, 408, 409, 425 and 429. */
  shouldStore? (statusCode: number): boolean
  /** Commit the handler's writes through `tx` together with the answer. Postgres store only. Default: false. */
  transactional?: boolean
  /** What a retry does when an earlier attempt died. Default: `'refuse'`, or `'rerun'` on a transactional route. */
  onAbandoned?: 'refuse' | 'rerun'
  /** A larger answer is delivered but not kept. Default: 1 MiB. */
  maxResponseBytes?: number
  /** The header that marks a replay. Default: `Idempotent-Replayed`. */
  replayHeader?: string
  /** The JSON body of the plugin's own refusals. Default: the problem itself. */
  errorResponse? (problem: Problem, request: FastifyRequest): unknown
}

export interface IdempotencyOptions extends IdempotencyRouteOptions {
  /** Default: `fastify.pg`, else `fastify.redis`. */
  store?: 'postgres' | 'redis' | 'memory' | IdempotencyStore
  /** Which routes are protected. Default: `POST` and `PATCH`. */
  methods?: readonly string[]
  /** The limit on one store call. Default: 2 s. */
  timeoutMs?: number
}

export interface IdempotencyContext {
  readonly key: string
  /** A UUID that every attempt at the same request shares, on any instance, even if the store lost the record. */
  readonly operationId: string
  /** True when an earlier attempt was abandoned. */
  readonly recovered: boolean
  /** Aborts when this attempt no longer owns the key. */
  readonly signal: AbortSignal
  /** The route's transaction. On a route that is not transactional, its queries reject. */
  readonly tx: Transaction
  /** Runs a foreign call once, and gives later attempts its recorded JSON result. */
  readonly step: <Result>(name: string, call: StepFunction<Result>) => Promise<Result>
}

export type IdempotencyHandle = Pick<Operator, 'inspect' | 'listAbandoned' | 'release' | 'settle'>

declare module 'fastify' {
  interface FastifyInstance {
    idempotency: IdempotencyHandle
  }

  interface FastifyRequest {
    /** Null on a request that is not protected, and until the handler is about to run. */
    readonly idempotency: IdempotencyContext | null
  }

  interface FastifyContextConfig {
    // Fastify infers the type of `config`, so an extra member would compile unless it is ruled out.
    idempotency?: (IdempotencyRouteOptions & { store?: never, methods?: never, timeoutMs?: never }) | boolean
  }
}
