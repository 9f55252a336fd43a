import { IdempotencyConfig, makeIdempotent } from '@aws-lambda-powertools/idempotency'
import { CachePersistenceLayer } from '@aws-lambda-powertools/idempotency/cache'
import type { IdempotencyRecord } from '@aws-lambda-powertools/idempotency/persistence'
import { createClient, createCluster } from '@redis/client'
import type { FastifyReply, FastifyRequest } from 'fastify'
import { bodyOf, capture, keyOf, present } from './glue.js'
import { DAY_MS, type Protection, type Settings } from './settings.js'

const TTL_SECONDS = DAY_MS / 1000

export async function powertoolsOptions ({ store, redisUrl: url }: Settings) {
  // The client's default timer on every command is costly, so it is off.
  const commandOptions = { timeout: undefined }
  const client = store === 'cluster' ? createCluster({ rootNodes: [{ url }], commandOptions }) : createClient({ url, commandOptions })
  await client.connect()

  // Version 2.35 leaves the payload's hash out of a finished record, so with validation on it refuses every replay.
  // This is its own write, with the hash kept.
  class ValidatingCacheLayer extends CachePersistenceLayer {
    protected override async _updateRecord (record: IdempotencyRecord): Promise<void> {
      const item = { status: record.getStatus(), expiration: record.expiryTimestamp, data: record.responseData, validation: record.payloadHash }
      await client.set(record.idempotencyKey, JSON.stringify(item), { EX: TTL_SECONDS })
    }
  }

  const persistenceStore = new ValidatingCacheLayer({ client })
  const config = new IdempotencyConfig({
    eventKeyJmesPath: 'key',
    payloadValidationJmesPath: 'body',
    throwOnNoIdempotencyKey: true,
    expiresAfterSeconds: TTL_SECONDS
  })
  // Outside Lambda it has no deadline for a claim, and would print a warning for every request.
  config.registerLambdaContext({ getRemainingTimeInMillis: () => 10_000 } as never)
  return { persistenceStore, config }
}

export const protection: Protection = async (app, settings) => {
  const options = await powertoolsOptions(settings)
  return handler => {
    const once = makeIdempotent(
      async (_event: object, request: FastifyRequest, reply: FastifyReply) => capture(reply, await handler.call(app, request, reply)),
      options
    )
    return { handler: async (request, reply) => present(reply, await once({ key: keyOf(request), body: bodyOf(request) }, request, reply)) }
  }
}
