// The fixed values are in stores and in other systems. If one changes, retries across an upgrade pay twice or are refused.
import fc from 'fast-check'
import t from 'tap'
import {
  BytesDigest, callerDigest, contentDigest, encodeFingerprint, encodeRoute, hasSameCaller, matches, operationIdOf, originOf
} from '../../lib/core/fingerprint.js'
import { keyOf, recordId, stepKeyOf, tokenSource } from '../../lib/core/identity.js'
import { callerOf, connectionOf } from '../../lib/fastify/caller.js'
import { format1CredentialsOf } from '../../lib/fastify/caller-format-1.js'
import { holds } from './property.js'

const REQUEST = { method: 'POST', path: '/payments', query: { a: '1' }, body: { recipient: 'ACME', amount: 49.90 } }
const CONTENT = 'qzbNfjGBl1AfNx-vmYoSaO'
const OPERATION_ID = 'f9c1f46f-59fa-8651-97be-07bc1ec477f6'

const fingerprintOf = (change = {}, caller = '', bytes = '') => ({ content: contentDigest({ ...REQUEST, ...change }), caller, bytes, format1Caller: () => caller })

function bytesDigest (chunks: Array<string | Buffer>, head = 'head') {
  const digest = new BytesDigest()
  for (const chunk of chunks) digest.update(chunk)
  return digest.digest(head)
}

t.test('stored formats', async t => {
  const headers = { authorization: 'Bearer secret', cookie: 'b=2; a=1', 'x-api-key': 'key', host: 'Shop.example.com:443' }
  const request = { headers, raw: { rawHeaders: Object.entries(headers).flat() } } as never
  t.equal(recordId('key-1'), 'key-1')
  t.equal(recordId('a@b%c'), 'a%40b%25c')
  t.equal(recordId('key-1', 'account-1'), 'key-1@ehaWOxvtmVBilV-D_8IOXJ')
  t.equal(contentDigest(REQUEST), CONTENT)
  t.equal(contentDigest({ ...REQUEST, query: {}, body: undefined }), 'nEEpljfFbBFmzySJDvHR4a')
  t.equal(callerDigest('key-1', format1CredentialsOf(request)), 'j32W7-Bm1jGI-NPAZ95822')
  const connection = connectionOf(request)
  connection.readCertificate({ encrypted: true, getPeerCertificate: () => ({ fingerprint256: 'AB:CD' }) } as never)
  t.equal(callerOf(request, connection, 'idempotency-key').text,
    'authorization=bearer secret\nclient certificate=AB:CD\ncookie a=1\ncookie b=2\nhost=shop.example.com\nx-api-key=key\n')
  t.equal(bytesDigest(['body']), 'nbEwT77yRgAiZTouckZ9oU')
  t.match(encodeFingerprint(fingerprintOf({}, 'CALLER', 'BYTES'), encodeRoute('POST', '/a b')), new RegExp(`^v2.${CONTENT}.CALLER.BYTES.\\d{13}.POST./a%20b$`))
  t.equal(operationIdOf('key-1', `v1.${CONTENT}`), OPERATION_ID)
  t.equal(operationIdOf('key-1', `v2.${CONTENT}..BYTES.1.POST./`), OPERATION_ID, 'with no caller, format 2 has the ids of format 1')
  t.equal(stepKeyOf(OPERATION_ID, 'charge'), '882c5b15-3690-8907-a28f-40719eb82e9e')
})

const tricky = fc.string({ unit: fc.constantFrom('a', '@', '%', '40', '25', 'é'), minLength: 1, maxLength: 4 })

t.test('record ids', async t => {
  const scope = fc.option(tricky, { nil: undefined })
  holds(t, 'give their key back', fc.property(tricky, scope, (key, scope) => keyOf(recordId(key, scope)) === key))
  holds(t, 'of another caller cannot be spelled as a key', fc.property(tricky, tricky, (key, scope) => recordId(recordId(key, scope)) !== recordId(key, scope)))
  t.not(recordId('a', '\ud800'), recordId('a', '\ud801'), 'differ for scopes that UTF-8 cannot tell apart')
})

t.test('fingerprints', async t => {
  const of = change => contentDigest({ ...REQUEST, ...change })
  t.equal(of({ path: '/%7Ea%2f' }), of({ path: '/~%61%2F' }))
  t.not(of({ path: '/a%2Fb' }), of({ path: '/a/b' }))
  t.not(of({ query: { a: '1' }, body: {} }), of({ query: {}, body: { a: '1' } }))
  t.not(callerDigest('a', 'x'), callerDigest('b', 'x'), 'one caller\'s records cannot be linked')

  const [x, y] = [callerDigest('a', 'x'), callerDigest('a', 'y')]
  const stored = encodeFingerprint(fingerprintOf({}, x), encodeRoute('POST', '/'))
  t.strictSame([fingerprintOf({ body: 1 }, x), fingerprintOf({}, y), fingerprintOf()].map(other => hasSameCaller(stored, other)), [true, false, false])
  t.notOk(matches(stored, fingerprintOf({ body: 1 }, x)), 'two requests with no hash of their bytes do not match by it')
  t.notOk(matches(stored.replace('v2', 'v3'), fingerprintOf({}, x)), 'an unknown format matches nothing')
})

t.test('the hash of a request\'s bytes', async t => {
  const chunks = fc.array(fc.string({ unit: 'grapheme', minLength: 1 }), { maxLength: 4 })
  holds(t, 'does not depend on how they arrive', fc.property(chunks, parts =>
    bytesDigest(parts) === bytesDigest([Buffer.from(parts.join(''))]) && bytesDigest(parts) === bytesDigest(parts.map(part => Buffer.from(part)))))
  t.not(bytesDigest(['ab'], 'c'), bytesDigest(['a'], 'bc'))
})

holds(t, 'a fingerprint gives its route back, and has no white space', fc.property(fc.string({ unit: 'grapheme' }), route => {
  const stored = encodeFingerprint(fingerprintOf(), encodeRoute('POST', route))
  return originOf(stored).route === route && !/\s/.test(stored)
}))

t.test('operation ids and step keys are distinct UUIDs', async t => {
  const UUID = /^[0-9a-f]{8}-[0-9a-f]{4}-8[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$/
  holds(t, 'for any text', fc.property(tricky, tricky, (a, b) => {
    const ids = [operationIdOf(a, b), stepKeyOf(a, b)]
    return ids[0] !== ids[1] && ids.every(id => UUID.test(id))
  }))
})

t.test('owner tokens do not repeat', async t => {
  t.equal(new Set([tokenSource(), tokenSource()].flatMap(next => Array.from({ length: 1000 }, next))).size, 2000)
})
