// Encrypts answers, step results and saved requests on their way to the store, and decrypts them on their way back.
//
// A ciphertext is `enc1.<key id>.<nonce, AES-256-GCM output and tag, in base64>`. It takes the place of an answer, or of
// the rest of a journal line after its label. Neither is then a valid answer or valid JSON, so a version or an instance
// that does not decrypt refuses the record, whatever the format of its fingerprint.
//
// One GCM key is safe for only 2^32 messages with random nonces, which a busy service writes in five days. So each part
// of each record has its own key, an HMAC of the record's id, its fingerprint and the part's label. Such a key encrypts
// a few messages at most, and a ciphertext that is copied to another record or step does not open there.
//
// The nonce is an HMAC of the same context and the plaintext, as in SIV mode. A write that is sent again therefore has
// the same bytes, which is how the Redis store knows a repeated answer from another attempt's.
import { createCipheriv, createDecipheriv, createHmac, createSecretKey, hkdfSync, type KeyObject } from 'node:crypto'
import { CIPHERTEXT_PREFIX, InvalidOption, UnreadableRecord } from './errors.js'
import { isEncryptedLine, labelOf } from './journal.js'
import type { Policy } from './policy.js'
import type {
  Claim, Completion, IdempotencyStore, JournalWrite, StepWrite, StoredRecord, StoreTransaction
} from './store.js'
import { type RecordName, TimedStore } from './timed-store.js'

const CIPHER = 'aes-256-gcm'
const KEY_BYTES = 32
const KEY_ID_BYTES = 6
const NONCE_BYTES = 12
const TAG_BYTES = 16
const HEAD_LENGTH = CIPHERTEXT_PREFIX.length + KEY_ID_BYTES / 3 * 4 + '.'.length
const ANSWER_LABEL = 'answer'

/** Reads keys from text such as an environment variable: 32 bytes each, in base64 or hexadecimal, with commas between. */
export function parseEncryptionKeys (list: string | undefined): Buffer[] {
  return (list ?? '').split(',').map(entry => entry.trim()).map((entry, i) => {
    if (/^[\da-f]{64}$/i.test(entry)) return Buffer.from(entry, 'hex')
    if (/^[\w+/-]{43}=?$/.test(entry)) return Buffer.from(entry, 'base64')
    throw new InvalidOption(
      `encryption key ${i + 1} must be ${KEY_BYTES} bytes in base64 or hexadecimal, as "openssl rand -base64 32" prints`
    )
  })
}

/** One of the `encryptionKeys`. It keeps only what it has derived, so the app may wipe its Buffer. */
class Key {
  /** How this key's ciphertexts begin. The id in it tells a missing key from a damaged record. */
  readonly head: string
  readonly #forKeys: KeyObject
  readonly #forNonces: KeyObject

  constructor (secret: Uint8Array) {
    const derive = (purpose: string, bytes: number): Buffer =>
      Buffer.from(hkdfSync('sha256', secret, '', `fastify-idempotency-key ${CIPHERTEXT_PREFIX}${purpose}`, bytes))
    this.head = `${CIPHERTEXT_PREFIX}${derive('id', KEY_ID_BYTES).toString('base64url')}.`
    this.#forKeys = createSecretKey(derive('keys', KEY_BYTES))
    this.#forNonces = createSecretKey(derive('nonces', KEY_BYTES))
  }

  encrypt (context: string, text: string): string {
    const plaintext = Buffer.from(text)
    const nonce = createHmac('sha256', this.#forNonces).update(context).update(plaintext).digest().subarray(0, NONCE_BYTES)
    const cipher = createCipheriv(CIPHER, this.#keyFor(context), nonce)
    const bytes = Buffer.concat([nonce, cipher.update(plaintext), cipher.final(), cipher.getAuthTag()])
    return this.head + bytes.toString('base64')
  }

  decrypt (context: string, ciphertext: string): string {
    const bytes = Buffer.from(ciphertext.slice(HEAD_LENGTH), 'base64')
    try {
      const nonce = bytes.subarray(0, NONCE_BYTES)
      const decipher = createDecipheriv(CIPHER, this.#keyFor(context), nonce, { authTagLength: TAG_BYTES })
      const plaintext = decipher.setAuthTag(bytes.subarray(-TAG_BYTES)).update(bytes.subarray(NONCE_BYTES, -TAG_BYTES))
      decipher.final()
      return plaintext.toString()
    } catch {
      throw new UnreadableRecord('an encrypted record is damaged, or was copied from another record')
    }
  }

  #keyFor (context: string): Buffer {
    return createHmac('sha256', this.#forKeys).update(context).digest()
  }
}

/** Encrypts under the first key, and decrypts with any. */
export class Keyring {
  readonly #keys: Key[]

  /** The errors here never show a value, because a wrong one is probably a key in another form. */
  constructor (secrets: readonly Uint8Array[]) {
    if (!Array.isArray(secrets) || secrets.length === 0) {
      throw new InvalidOption(`"encryptionKeys" must be an array of one or more Buffers of ${KEY_BYTES} bytes`)
    }
    this.#keys = Array.from(secrets, (secret: unknown, i) => {
      if (secret instanceof Uint8Array && secret.length === KEY_BYTES) return new Key(secret)
      const found = secret instanceof Uint8Array ? `has ${secret.length}` : `is of type ${typeof secret}`
      throw new InvalidOption(`"encryptionKeys[${i}]" must be a Buffer of ${KEY_BYTES} bytes, but ${found}`)
    })
  }

  encrypt (record: RecordName, label: string, text: string): string {
    return this.#keys[0]!.encrypt(contextOf(record, label), text)
  }

  decrypt (record: RecordName, label: string, ciphertext: string): string {
    const key = this.#keys.find(({ head }) => ciphertext.startsWith(head))
    if (key === undefined) throw new UnreadableRecord('the record is encrypted under a key that is not in encryptionKeys')
    return key.decrypt(contextOf(record, label), ciphertext)
  }
}

// No JSON array is the start of another, so a context cannot run into the plaintext that is hashed after it.
function contextOf ({ id, fingerprint }: RecordName, label: string): string {
  return JSON.stringify([id, fingerprint, label])
}

/** The store as the core calls it under `encryptionKeys`. The core sees only plaintext, and the store only ciphertext. */
export class EncryptedStore extends TimedStore {
  readonly #keyring: Keyring

  constructor (store: IdempotencyStore, timeoutMs: number, keyring: Keyring) {
    super(store, timeoutMs)
    this.#keyring = keyring
  }

  override claim (claim: Claim): Promise<StoredRecord | null> {
    return super.claim(claim).then(record => record && this.decrypt(claim.id, record))
  }

  override read (id: string): Promise<StoredRecord | null> {
    return super.read(id).then(record => record && this.decrypt(id, record))
  }

  override append (write: JournalWrite & RecordName): Promise<boolean> {
    return super.append(this.#encryptLines(write))
  }

  override recordStatement (write: StepWrite & RecordName): string {
    return super.recordStatement(this.#encryptLines(write))
  }

  override complete (completion: Completion): Promise<boolean> {
    return super.complete(this.#encryptAnswer(completion))
  }

  override begin (policy: Policy): StoreTransaction {
    const transaction = super.begin(policy)
    return {
      query: (query, values) => transaction.query(query, values),
      defer: transaction.defer?.bind(transaction),
      commit: completion => transaction.commit(this.#encryptAnswer(completion)),
      rollback: () => transaction.rollback()
    }
  }

  /** Whatever was written without encryption passes as it is. One journal may have both kinds of line. */
  override decrypt (id: string, record: StoredRecord): StoredRecord {
    const name = { id, fingerprint: record.fingerprint }
    if (record.finished) {
      if (!record.answer.startsWith(CIPHERTEXT_PREFIX)) return record
      const answer = this.#keyring.decrypt(name, ANSWER_LABEL, record.answer)
      return { finished: true, fingerprint: record.fingerprint, answer }
    }
    const journal = mapLines(record.journal, line => {
      if (!isEncryptedLine(line)) return line
      const space = line.lastIndexOf(' ')
      return this.#keyring.decrypt(name, line.slice(0, space), line.slice(space + 1))
    })
    return { ...record, journal }
  }

  #encryptAnswer (completion: Completion): Completion {
    return { ...completion, answer: this.#keyring.encrypt(completion, ANSWER_LABEL, completion.answer) }
  }

  #encryptLines<Write extends JournalWrite & RecordName> (write: Write): Write {
    const text = mapLines(write.text, line => {
      const label = labelOf(line)
      return label === undefined ? line : `${label} ${this.#keyring.encrypt(write, label, line)}`
    })
    return { ...write, text }
  }
}

function mapLines (text: string, change: (line: string) => string): string {
  return text.split('\n').map(change).join('\n')
}
