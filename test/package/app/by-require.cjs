const assert = require('node:assert/strict')
const Fastify = require('fastify')
const { idempotencyPlugin } = require('fastify-idempotency-key')
const { storeContract } = require('fastify-idempotency-key/testing')
const payTwice = require('./pay-twice.cjs')

assert.ok(storeContract.length > 0)

payTwice(Fastify, idempotencyPlugin)
