// Connects a route's `resume` option to the core's resumer.
import { inspect } from 'node:util'
import type { FastifyRequest } from 'fastify'
import { type Answer, answerFrom, type KnownAnswer } from '../core/answer.js'
import type { Attempt } from '../core/attempt.js'
import type { Engine } from '../core/engine.js'
import { Misuse } from '../core/errors.js'
import type { Endpoint } from '../core/operation.js'
import { Resumer } from '../core/resumer.js'
import { encodeRequest } from '../core/saved-request.js'
import { detachedReply, rootOf, type RouteContext } from './route-contexts.js'
import type { IdempotencyRouteOptions } from './types.js'

type Resume = NonNullable<IdempotencyRouteOptions['resume']>

/** Routes with the same URL and different constraints, such as two versions, each resume their own keys. */
function queueNameOf ({ method, route }: Endpoint, constraints: object): string {
  const conditions = Object.entries(constraints).map(([name, value]) => `${name}=${textOf(value)}`)
  return [method, route, ...conditions.sort()].join(' ')
}

// The value of a custom constraint may be an object, which `String` would not tell from another.
function textOf (value: unknown): string {
  if (typeof value === 'string') return value
  return inspect(value, { depth: null, sorted: true, compact: true, breakLength: Infinity })
}

/**
 * Gives the attempt a copy of the request, before the handler can change it. If the request cannot be copied, the key
 * is freed. It then resolves to false for a request that is too large, and rejects for any other.
 */
export async function copyForResume (
  attempt: Attempt, { body, params, query }: FastifyRequest, scope: string | undefined, constraints: object
): Promise<boolean> {
  let encoded: string | null = null
  try {
    encoded = encodeRequest({ body, params, query, scope })
  } finally {
    if (encoded === null) await attempt.end('notRun')
  }
  if (encoded !== null) attempt.keepResumable(queueNameOf(attempt.operation.endpoint, constraints), encoded)
  return encoded !== null
}

/** Starts resuming once the app is ready, so that `resume` can use whatever other `onReady` hooks set up. */
export function resumeRoute (
  engine: Engine, context: RouteContext, endpoint: Endpoint, constraints: object, resume: Resume
): void {
  const { server } = context
  const resumer = new Resumer(engine, {
    name: queueNameOf(endpoint, constraints),
    endpoint,
    log: server.log,
    resume: async (request, idempotency) => serialize(context, await resume(request, idempotency))
  })
  rootOf(server).ready().then(() => resumer.run(), () => {})
}

/** Lets Fastify serialize the answer, so that the response schema removes the same members as for the handler. */
async function serialize (context: RouteContext, given: KnownAnswer): Promise<Answer> {
  const { statusCode, headers = {}, body } = Object(given) as KnownAnswer
  if (typeof statusCode !== 'number') throw new Misuse('"resume" must resolve to { statusCode, headers, body }')
  const { reply, payload } = detachedReply(context)
  reply.code(statusCode).headers(headers).send(body)
  const serialized = await payload
  if (typeof serialized === 'object' && !Buffer.isBuffer(serialized)) {
    throw new Misuse('the body that "resume" gives must be text, bytes, or a value for the route\'s JSON serializer')
  }
  return answerFrom({ statusCode, headers: reply.getHeaders() as KnownAnswer['headers'], body: serialized })
}
