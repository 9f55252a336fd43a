import { Type, type TSchema } from '@sinclair/typebox'
import type { FastifyRequest } from 'fastify'
import { AMOUNT_LIMIT } from '../plugins/payments/money.js'
import { UUID } from '../plugins/payments/tables.js'
import { invalidRequest, PROBLEM_JSON } from '../plugins/problems.js'

// A 400 says '"member" must be <description>', so each description of a request's member completes that sentence.

export const Amount = Type.Number({
  exclusiveMinimum: 0,
  exclusiveMaximum: AMOUNT_LIMIT,
  description: `a JSON number in major units, above 0 and below ${AMOUNT_LIMIT}, ` +
    'with no more decimals than its currency has',
  examples: [49.9]
})

export const Currency = Type.String({
  pattern: '^[A-Za-z]{3}$',
  default: 'USD',
  description: 'a three-letter ISO 4217 code'
})

const TEXT = {
  maxLength: 255,
  // Postgres cannot store NUL, and a lone surrogate would reach it as U+FFFD.
  pattern: '^(?=\\s*\\S)[^\\u0000\\p{Surrogate}]*$',
  description: 'text of 1 to 255 characters, not blank, without NUL or a lone surrogate'
}

export const Recipient = Type.String({ ...TEXT, examples: ['ACME'] })
export const Reference = Type.String({ ...TEXT, examples: ['order-1'] })
/** It has no example, because /docs would fill that in and so filter every list. */
export const ReferenceFilter = Type.String(TEXT)

const Id = Type.String({ format: 'uuid' })
const Timestamp = Type.String({ format: 'date-time' })

export const PaymentParams = Type.Object({ id: Type.String({ description: 'a paymentId' }) })

/** A retry gets this answer again, so it holds only values that never change. */
export const CreatedPayment = Type.Object({
  paymentId: Id,
  amount: Amount,
  currency: Currency,
  recipient: Recipient,
  reference: Type.Optional(Reference),
  status: Type.String({ examples: ['succeeded'] }),
  createdAt: Timestamp
}, { description: 'The new payment.' })

export const Payment = Type.Object({
  ...CreatedPayment.properties,
  amountRefunded: Type.Number({ minimum: 0, description: 'the sum of its refunds, in major units' })
}, { description: 'The payment.' })

export const Refund = Type.Object(
  { refundId: Id, paymentId: Id, amount: Amount, currency: Currency, createdAt: Timestamp },
  { description: 'The refund.' }
)

export const PageQuery = Type.Object({
  limit: Type.Integer({ minimum: 1, maximum: 100, default: 20, description: 'a whole number from 1 to 100' }),
  cursor: Type.Optional(
    Type.String({ pattern: UUID.source, description: 'the nextCursor of an earlier page of this list' })
  )
}, { additionalProperties: false })

/** A `preValidation` hook for a route that takes `PageQuery`. */
export async function prepareQuery (request: FastifyRequest): Promise<void> {
  // Fastify keeps a value that it cannot decode as it was sent. A search for it would wrongly find nothing.
  try {
    decodeURIComponent(request.url)
  } catch {
    throw invalidRequest('The query must be percent-encoded UTF-8. Write "%" as "%25".')
  }
  // A query holds only text, and the service turns Ajv's coercion off.
  const query = request.query as { limit?: unknown }
  if (typeof query.limit === 'string' && /^\d+$/.test(query.limit)) query.limit = Number(query.limit)
}

export const Page = <Item extends TSchema>(item: Item) => Type.Object({
  data: Type.Array(item),
  nextCursor: Type.Union([Type.String(), Type.Null()])
}, { description: 'One page, newest first. nextCursor is null on the last.' })

const Problem = Type.Object({
  type: Type.String(),
  title: Type.String(),
  status: Type.Integer(),
  detail: Type.String(),
  error: Type.String(),
  error_description: Type.Optional(Type.String())
})

export const refusal = (description: string) => ({ description, content: { [PROBLEM_JSON]: { schema: Problem } } })

/** The refusals that any route can give. The idempotency plugin adds its own to the OpenAPI document. */
export const refusals = {
  400: refusal('`invalid_request`: `detail` names what is wrong.'),
  '4xx': refusal('Refused: `error` holds a stable code, and `detail` says what to do.')
}
