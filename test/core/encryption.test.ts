import { randomBytes } from 'node:crypto'
import { inspect } from 'node:util'
import fc from 'fast-check'
import Fastify from 'fastify'
import t from 'tap'
import { EncryptedStore, Keyring } from '../../lib/core/encryption.js'
import { parseJournal, releaseLine, requestLine, resultOf, stepLine } from '../../lib/core/journal.js'
import { idempotencyPlugin, memoryStore, parseEncryptionKeys } from '../../lib/index.js'
import { newClaim } from '../support/open-store.js'

const key = Buffer.alloc(32, 1)
const keyring = new Keyring([key])
const record = { id: 'order-1', fingerprint: 'v2.a' }

t.test('the format does not change', async t => {
  // This was computed with Python's hmac and cryptography packages.
  const stored = 'enc1.qb4IAEvg.qZqHg+JTaoeeIH4b2W8NjY1jN+Stj7rrOMmM+H420I0K/1dGnnQBwh0eyD8IV2tm5XM='
  t.equal(keyring.decrypt(record, 'answer', stored), '201 json\n{"to":"Zoë"}')
  t.equal(keyring.encrypt(record, 'answer', '201 json\n{"to":"Zoë"}'), stored)
})

t.test('a write that is sent again has the same bytes, and any other has its own nonce', async t => {
  const nonceOf = (name, label, text) => keyring.encrypt(name, label, text).split('.')[2].slice(0, 16)
  const nonces = [
    nonceOf(record, 'answer', 'a'),
    nonceOf(record, 'answer', 'a'),
    nonceOf(record, 'answer', 'b'),
    nonceOf(record, '{"request"', 'a'),
    nonceOf({ ...record, id: 'order-2' }, 'answer', 'a'),
    nonceOf({ ...record, fingerprint: 'v2.b' }, 'answer', 'a')
  ]
  t.equal(nonces[0], nonces[1])
  t.equal(new Set(nonces).size, nonces.length - 1)
})

t.test('a ciphertext with any byte changed, or cut anywhere, does not open', async t => {
  const [prefix, id, data] = keyring.encrypt(record, 'answer', '204 empty\n').split('.')
  const bytes = Buffer.from(data, 'base64')
  const damaged = [...bytes.keys()].flatMap(at => [Buffer.from(bytes).fill(bytes[at] ^ 1, at, at + 1), bytes.subarray(0, at)])
  const causes = damaged.map(each => {
    try {
      return keyring.decrypt(record, 'answer', `${prefix}.${id}.${each.toString('base64')}`)
    } catch (error) {
      return error.message
    }
  })
  t.strictSame([...new Set(causes)], ['an encrypted record is damaged, or was copied from another record'])
})

t.test('any step name and result come back, beside lines that were written without encryption', async t => {
  const text = fc.string({ unit: fc.constantFrom('"', '\\', ' ', '}', '\n', '\0', '\u2028', '\ud800', 'é', ' enc1.', 'a') })
  let count = 0
  await t.resolves(fc.assert(fc.asyncProperty(text, text, async (name, result) => {
    const raw = memoryStore()
    const store = new EncryptedStore(raw, 20_000, keyring)
    const claim = newClaim(`key-${count++}`)
    await store.claim(claim)
    await raw.append({ ...claim, text: stepLine(`plain${name}`, result) })
    await store.append({ ...claim, text: requestLine('SECRET') + stepLine(name, ['SECRET', result]) + releaseLine('owner') })

    const { journal: stored } = await raw.read(claim.id) as any
    const { steps, request, releasedBy } = parseJournal((await store.read(claim.id) as any).journal)
    store.close()
    return !stored.includes('SECRET') && stored.includes(`\n{"step":${JSON.stringify(name)} enc1.`) &&
      request === 'SECRET' && releasedBy.has('owner') &&
      resultOf(steps.get(name))[1] === result && resultOf(steps.get(`plain${name}`)) === result
  }), { seed: 1, numRuns: 300 }))
})

t.test('keys are read from base64 and hexadecimal', async t => {
  const secret = Buffer.alloc(32, 0xfb)
  const forms = [secret.toString('base64'), secret.toString('base64url'), secret.toString('hex').toUpperCase()]
  t.strictSame(parseEncryptionKeys(` ${forms.join(' , ')}\n`), [secret, secret, secret])
  for (const list of [undefined, '', 'hunter2', 'hunter2'.repeat(9), `${forms[0]},`, `${forms[0]} ${forms[0]}`]) {
    t.throws(() => parseEncryptionKeys(list), { message: /^[\w-]+: encryption key \d must be 32 bytes in base64 [^+]+ prints$/ })
  }
})

t.test('a bad option stops start-up, and the error shows no key', async t => {
  const secret = randomBytes(32)
  const text = secret.toString('base64')
  const notAList = '"encryptionKeys" must be an array of one or more Buffers of 32 bytes'
  for (const [encryptionKeys, message] of [
    [secret, notAList],
    [text, notAList],
    [[], notAList],
    [null, notAList],
    [[text], '"encryptionKeys[0]" must be a Buffer of 32 bytes, but is of type string'],
    [[secret, undefined], '"encryptionKeys[1]" must be a Buffer of 32 bytes, but is of type undefined'],
    [[Buffer.from(text)], '"encryptionKeys[0]" must be a Buffer of 32 bytes, but has 44']
  ] as any[]) {
    const error = await Fastify().register(idempotencyPlugin, { store: 'memory', encryptionKeys }).ready().then(() => null, error => error)
    t.equal(error?.message, `fastify-idempotency-key: ${message}`)
  }
  t.notMatch(inspect(new Keyring([secret]), { depth: null, showHidden: true }), /Buffer|Uint8Array/)
})
