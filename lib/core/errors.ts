import createError from '@fastify/error'

export const InvalidOption = createError<[string]>('FST_IDEMPOTENCY_INVALID_OPTION', 'fastify-idempotency-key: %s')
export const UnusableStore = createError<[string]>('FST_IDEMPOTENCY_UNUSABLE_STORE', 'fastify-idempotency-key: %s')
export const Misuse = createError<[string]>('FST_IDEMPOTENCY_MISUSE', 'fastify-idempotency-key: %s')
export const OwnershipLost =
  createError<[string]>('FST_IDEMPOTENCY_OWNERSHIP_LOST', 'This attempt no longer owns its idempotency key: %s')
export const StepNotCommitted =
  createError<[step: string, cause: string]>('FST_IDEMPOTENCY_STEP_NOT_COMMITTED', 'Step "%s" has no result: %s')
export const DeferredWriteFailed =
  createError<[string]>('FST_IDEMPOTENCY_DEFERRED_WRITE_FAILED', 'A statement given to tx.defer failed: %s')

/** `run` gives no value. `code` and `statusCode` are those of the problem that an HTTP client would get. */
export class IdempotencyError extends Error {
  override readonly name = 'IdempotencyError'

  constructor (readonly code: string, readonly statusCode: number, message: string, cause?: unknown) {
    super(message, cause === undefined ? undefined : { cause })
  }
}

/** A failed store call. It keeps only the driver's message, because drivers attach the data that they were sending. */
export class StoreError extends Error {
  override readonly name = 'StoreError'
  readonly code = 'FST_IDEMPOTENCY_STORE_ERROR'
  readonly statusCode = 503
  /** False only when the call certainly changed nothing. */
  readonly mayHaveApplied: boolean

  constructor (message: string, mayHaveApplied: boolean) {
    super(message)
    this.mayHaveApplied = mayHaveApplied
  }

  static from (error: unknown, mayHaveApplied: boolean = true): StoreError {
    if (error instanceof StoreError) return error
    // A refused connection to a name with several addresses has a code and an empty message.
    const { message, code } = Object(error) as { message?: string, code?: string }
    return new StoreError(message || code || String(error), mayHaveApplied)
  }
}

/** How every ciphertext begins. See encryption.ts. */
export const CIPHERTEXT_PREFIX = 'enc1.'

/** The store gave a record that is damaged, or that no key opens. */
export class UnreadableRecord extends StoreError {
  constructor (cause: string) {
    super(cause, false)
  }

  /** A ciphertext reaches the code that parses records only when there are no keys. */
  static withoutKeys (): UnreadableRecord {
    return new UnreadableRecord('the record is encrypted, and no encryptionKeys are set')
  }
}

/** A store call that we have stopped waiting for. */
export class StoreTimeout extends StoreError {
  readonly #call: Promise<unknown>

  constructor (timeoutMs: number, call: Promise<unknown>) {
    super(`the store did not answer within ${timeoutMs} ms`, true)
    this.#call = call
  }

  /** The call itself, which may still settle. This is a getter so that loggers leave it out. */
  get call (): Promise<unknown> {
    return this.#call
  }
}
