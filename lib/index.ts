import type { FastifyPluginAsync } from 'fastify'
import { createPlugin } from './fastify/plugin.js'
import type { IdempotencyOptions } from './fastify/types.js'
import { memoryStore } from './stores/memory.js'
import { postgresStore } from './stores/postgres/index.js'
import { redisStore } from './stores/redis/index.js'

export const idempotencyPlugin: FastifyPluginAsync<IdempotencyOptions> =
  createPlugin({ postgres: postgresStore, redis: redisStore, memory: memoryStore })

export default idempotencyPlugin

export { memoryStore, postgresStore, redisStore }
export { postgresMigrationSql } from './stores/postgres/migration.js'
export { parseEncryptionKeys } from './core/encryption.js'
export { IdempotencyError } from './core/errors.js'
export { idempotencyChannel } from './core/telemetry.js'

export type { KnownAnswer } from './core/answer.js'
export type { IdempotencyContext } from './core/context.js'
export type { KeyReference, KeyReport, OperatorResult, SettleOptions } from './core/key-admin.js'
export type { ResumedRequest } from './core/saved-request.js'
export type { StepContext } from './core/steps.js'
export type {
  Claim, CommitResult, Completion, IdempotencyStore, JournalWrite, LapsedPage, Lease, Owner, QueryConfig, QueryResult,
  ResumeEntry, ResumeQuery, ScheduledResume, StepWrite, StoreContext, StoredRecord, StoreTransaction, TakeOver, Transaction,
  TransactionOptions
} from './core/store.js'
export type { IdempotencyEvent, IdempotencyOutcome } from './core/telemetry.js'
export type { CountOptions, UnresolvedCount } from './core/unresolved-count.js'
export type { Problem, ProblemCode } from './fastify/problems.js'
export type { RunOptions, RunResult } from './fastify/run.js'
export type { IdempotencyHandle, IdempotencyOptions, IdempotencyRouteOptions } from './fastify/types.js'
export type { MemoryStoreOptions } from './stores/memory.js'
export type { PostgresStoreOptions } from './stores/postgres/index.js'
export type { RedisStoreOptions } from './stores/redis/index.js'
