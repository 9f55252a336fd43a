// The usual Postgres recipe: INSERT ... ON CONFLICT claims the key, and UPDATE saves the answer.
import { hash } from 'node:crypto'
import type { FastifyReply, FastifyRequest } from 'fastify'
import type { Pool } from 'pg'
import { bodyOf, capture, keyOf, present, type Answer } from './glue.js'
import type { Protection, Route } from './settings.js'

const claim = {
  name: 'claim',
  text: "INSERT INTO textbook_keys (key, fingerprint, expires_at) VALUES ($1, $2, now() + interval '1 day') ON CONFLICT (key) DO NOTHING"
}
const read = { name: 'read', text: 'SELECT fingerprint, status, location, body FROM textbook_keys WHERE key = $1' }
const save = { name: 'save', text: 'UPDATE textbook_keys SET status = $2, location = $3, body = $4 WHERE key = $1' }

export const protection: Protection = async (app, { transactional }) => {
  const { pool } = app.pg

  async function once (database: Pick<Pool, 'query'>, handler: Route['handler'], request: FastifyRequest, reply: FastifyReply): Promise<Answer> {
    const key = keyOf(request)
    const fingerprint = hash('sha256', `${request.method} ${request.url} ${JSON.stringify(bodyOf(request))}`, 'base64')
    const { rowCount } = await database.query({ ...claim, values: [key, fingerprint] })
    if (rowCount === 0) {
      const { rows: [stored] } = await database.query({ ...read, values: [key] })
      if (stored.fingerprint !== fingerprint) return { status: 422, body: '{"error":"reused"}' }
      return stored.status === null ? { status: 409, body: '{"error":"in progress"}' } : stored
    }
    const answer = capture(reply, await handler.call(app, request, reply))
    await database.query({ ...save, values: [key, answer.status, answer.location, answer.body] })
    return answer
  }

  if (!transactional) return handler => ({ handler: async (request, reply) => present(reply, await once(pool, handler, request, reply)) })

  app.decorateRequest('idempotency', null)
  return handler => ({
    async handler (request, reply) {
      const tx = await pool.connect()
      try {
        await tx.query('BEGIN')
        Object.assign(request, { idempotency: { tx } })
        const answer = await once(tx, handler, request, reply)
        await tx.query('COMMIT')
        return present(reply, answer)
      } catch (error) {
        await tx.query('ROLLBACK')
        throw error
      } finally {
        tx.release()
      }
    }
  })
}
