import assert from 'node:assert/strict'
import { createRequire } from 'node:module'
import Fastify from 'fastify'
import idempotencyPlugin, * as imported from 'fastify-idempotency-key'
import { storeContract } from 'fastify-idempotency-key/testing'
import payTwice from './pay-twice.cjs'

assert.equal(imported.idempotencyPlugin, idempotencyPlugin)
const required = createRequire(import.meta.url)('fastify-idempotency-key')
for (const name of ['idempotencyPlugin', 'idempotencyChannel', 'IdempotencyError', 'memoryStore', 'postgresStore', 'postgresMigrationSql', 'redisStore']) {
  assert.ok(imported[name], name)
  assert.equal(imported[name], required[name], `${name} is one value, however it is loaded`)
}
assert.ok(storeContract.length > 0)

await payTwice(Fastify, idempotencyPlugin)
