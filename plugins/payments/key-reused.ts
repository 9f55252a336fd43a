import type { onSendHookHandler } from 'fastify'
import { Problem } from '../problems.js'

const CODE = 'idempotency_key_reused'
const DETAIL = 'This Idempotency-Key was used for a different request. Use a new key for a new request.'

/**
 * For a key whose record Redis has lost, and whose tie belongs to another request. The plugin would store a
 * 422 in the place of that request's answer, so this passes it as a 409, which releases the key.
 */
export const keyReused = (): Problem => new Problem(409, CODE, DETAIL)

const thrown = keyReused().toBody()
const sent = new Problem(422, CODE, DETAIL).toBody()

/** Runs after the plugin's own hook, and gives the client the 422 that it would have got with the record. */
export const sendKeyReusedAs422: onSendHookHandler = (_request, reply, payload, done) => {
  if (payload !== thrown) return done(null, payload)
  reply.code(422)
  done(null, sent)
}
