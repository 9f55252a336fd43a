import { Type, type TSchema } from '@sinclair/typebox'
import type { FastifyRequest } from 'fastify'
import { UUID } from '../plugins/payments/index.js'
import { AMOUNT_LIMIT } from '../plugins/payments/money.js'
import { PROBLEM_JSON } from '../plugins/problems.js'

// A request member's description completes the sentence '"member" must be ...' in a 400.

const Amount = Type.Number({
  exclusiveMinimum: 0,
  exclusiveMaximum: AMOUNT_LIMIT,
  description: `a JSON number in major units, above 0 and below ${AMOUNT_LIMIT}, with no more decimals than its currency has`,
  examples: [49.9]
})

const Currency = Type.String({ pattern: '^[A-Za-z]{3}$', default: 'USD', description: 'a three-letter ISO 4217 code' })

const Recipient = Type.String({
  maxLength: 255,
  // Postgres cannot store NUL, and a lone surrogate would reach it as U+FFFD.
  pattern: '^(?=\\s*\\S)[^\\u0000\\p{Surrogate}]*$',
  description: 'text of 1 to 255 characters, not blank, without NUL or a lone surrogate',
  examples: ['ACME']
})

const Id = Type.String({ format: 'uuid' })
const Timestamp = Type.String({ format: 'date-time' })

export const NewPayment = Type.Object({ amount: Amount, recipient: Recipient, currency: Type.Optional(Currency) }, { additionalProperties: false })

export const NewRefund = Type.Object({ amount: Amount }, { additionalProperties: false })

export const PaymentParams = Type.Object({ id: Type.String({ description: 'a paymentId' }) })

export const Payment = Type.Object({
  paymentId: Id,
  amount: Amount,
  currency: Currency,
  recipient: Recipient,
  status: Type.String({ examples: ['succeeded'] }),
  createdAt: Timestamp
}, { description: 'The payment.' })

export const Refund = Type.Object({ refundId: Id, paymentId: Id, amount: Amount, currency: Currency, createdAt: Timestamp }, { description: 'The refund.' })

export const PageQuery = Type.Object({
  limit: Type.Integer({ minimum: 1, maximum: 100, default: 20, description: 'a whole number from 1 to 100' }),
  cursor: Type.Optional(Type.String({ pattern: UUID.source, description: 'the nextCursor of an earlier page of this list' }))
}, { additionalProperties: false })

/** A query string holds only text, and coercion is off. */
export async function parseLimit (request: FastifyRequest): Promise<void> {
  const query = request.query as { limit?: unknown }
  if (typeof query.limit === 'string' && /^\d+$/.test(query.limit)) query.limit = Number(query.limit)
}

export const Page = <Item extends TSchema>(item: Item) => Type.Object({
  data: Type.Array(item),
  nextCursor: Type.Union([Type.String(), Type.Null()])
}, { description: 'One page, newest first. nextCursor is null on the last.' })

const Problem = Type.Object({ type: Type.String(), title: Type.String(), status: Type.Integer(), detail: Type.String(), error: Type.String() })

export const refusal = (description: string) => ({ description, content: { [PROBLEM_JSON]: { schema: Problem } } })

/** The idempotency plugin adds its own. */
export const refusals = {
  400: refusal('`invalid_request`: `detail` names what is wrong.'),
  '4xx': refusal('Refused: `error` holds a stable code, and `detail` says what to do.')
}
