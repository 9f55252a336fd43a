// The fixed values are in stores and in other systems. If one changes, retries across an upgrade pay twice or are refused.
import fc from 'fast-check'
import t from 'tap'
import { fingerprintOf, keyOf, operationIdOf, recordId, sameCredentials, stepKeyOf, tokenSource } from '../../lib/core/identity.js'
import { credentialsOf } from '../../lib/fastify/credentials.js'
import { holds } from './property.js'

const REQUEST = { method: 'POST', path: '/payments', query: { a: '1' }, body: { recipient: 'ACME', amount: 49.90 } }
const FINGERPRINT = 'v1.qzbNfjGBl1AfNx-vmYoSaO'
const OPERATION_ID = 'f9c1f46f-59fa-8651-97be-07bc1ec477f6'

t.test('stored formats', async t => {
  const headers = { authorization: 'Bearer secret', cookie: 'b=2; a=1', 'x-api-key': 'key' }
  const credentials = credentialsOf({ headers, raw: { rawHeaders: Object.entries(headers).flat() } } as never)
  t.equal(recordId('key-1'), 'key-1')
  t.equal(recordId('a@b%c'), 'a%40b%25c')
  t.equal(recordId('key-1', 'account-1'), 'key-1@ehaWOxvtmVBilV-D_8IOXJ')
  t.equal(fingerprintOf('key-1', REQUEST, ''), FINGERPRINT)
  t.equal(fingerprintOf('key-1', { ...REQUEST, query: {}, body: undefined }, ''), 'v1.nEEpljfFbBFmzySJDvHR4a')
  t.equal(fingerprintOf('key-1', REQUEST, credentials), 'v1.qzbNfjGBl1AfNx-vmYoSaO.j32W7-Bm1jGI-NPAZ95822')
  t.equal(operationIdOf('key-1', FINGERPRINT), OPERATION_ID)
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
  const of = (change, credentials = '', id = 'a') => fingerprintOf(id, { ...REQUEST, ...change }, credentials)
  t.equal(of({ path: '/%7Ea%2f' }), of({ path: '/~%61%2F' }))
  t.not(of({ path: '/a%2Fb' }), of({ path: '/a/b' }))
  t.not(of({ query: { a: '1' }, body: {} }), of({ query: {}, body: { a: '1' } }))
  t.strictSame([of({ body: 1 }, 'x'), of({}, 'y'), of({})].map(other => sameCredentials(of({}, 'x'), other)), [true, false, false])
  t.notOk(sameCredentials(of({}, 'x', 'a'), of({}, 'x', 'b')), 'one caller\'s records cannot be linked')
})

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
