import type { FastifyRequest } from 'fastify'
import type { KnownAnswer } from '../core/answer.js'
import type { IdempotencyContext } from '../core/context.js'
import type { KeyAdmin } from '../core/key-admin.js'
import type { PolicyOptions } from '../core/policy.js'
import type { ResumedRequest } from '../core/saved-request.js'
import type { IdempotencyStore } from '../core/store.js'
import type { Problem } from './problems.js'
import type { Run } from './run.js'

type Awaitable<Value> = Value | Promise<Value>
type Identifier = string | number | bigint

/** What a route's `config.idempotency` may override. */
export interface IdempotencyRouteOptions extends PolicyOptions {
  /** With false, a request without a key runs unprotected. Default: true. */
  required?: boolean
  /** Who the caller is. It runs after the route's authentication. */
  scope? (request: FastifyRequest): Awaitable<Identifier | null | undefined>
  /** Set this when you add `scope`, so that a retry of a request from before then does not run again. Default: false. */
  previouslyUnscoped?: boolean
  /** Allows a NestJS or tRPC route to be protected. A replay skips its guards and context. Default: false. */
  authenticatedBeforeHandler?: boolean
  /** The header that carries the key. Default: `Idempotency-Key`. */
  header?: string
  /** Where the key comes from, instead of a header. It runs after validation. */
  key? (request: FastifyRequest): Awaitable<Identifier | null | undefined>
  /** The value to hash in the body's place. */
  fingerprint? (request: FastifyRequest): unknown
  /** The header that marks a replay. Default: `Idempotent-Replayed`. */
  replayHeader?: string
  /** The JSON body of the plugin's own errors. Default: the problem itself. */
  errorResponse? (problem: Problem, request: FastifyRequest): unknown
  /** Finishes an abandoned request whose client does not retry. It implies `onAbandoned: 'rerun'`. For a route only. */
  resume? (request: ResumedRequest, context: IdempotencyContext): Awaitable<KnownAnswer>
}

export interface IdempotencyOptions extends Omit<IdempotencyRouteOptions, 'resume'> {
  /** Default: `fastify.pg`, else `fastify.redis`. */
  store?: 'postgres' | 'redis' | 'memory' | IdempotencyStore
  /** Which routes are protected. Default: `POST` and `PATCH`. */
  methods?: readonly string[]
  /** The limit on one store call. Default: 2 s. */
  timeoutMs?: number
  /** Keys of 32 bytes. Answers, step results and saved requests are encrypted under the first, and opened with any. */
  encryptionKeys?: readonly Uint8Array[]
}

type PluginOnlyOption = Exclude<keyof IdempotencyOptions, keyof IdempotencyRouteOptions>
type OperatorTool = 'inspect' | 'listAbandoned' | 'listUnresolved' | 'countUnresolved' | 'release' | 'settle'

export type IdempotencyHandle = Pick<KeyAdmin, 'store' | OperatorTool> & {
  /** Calls a function at most once for a name, scope and key, and gives later calls its value. */
  run: Run
}

declare module 'fastify' {
  interface FastifyInstance {
    idempotency: IdempotencyHandle
  }

  interface FastifyRequest {
    /** Null until the handler is about to run. Without a key it stays null, unless the route is transactional or reruns. */
    readonly idempotency: IdempotencyContext | null
  }

  interface FastifyContextConfig {
    // Fastify infers the type of `config`, so an extra member would compile unless it is ruled out.
    idempotency?: (IdempotencyRouteOptions & { [Name in PluginOnlyOption]?: never }) | boolean
  }
}
