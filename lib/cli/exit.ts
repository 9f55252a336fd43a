export const EXIT = { done: 0, failed: 1, usage: 2, nothing: 3 } as const

export class UsageError extends Error {}

// The library's own checks of an option or an argument, and Node's of a flag or a header.
const USAGE_CODES = /^(FST_IDEMPOTENCY_(INVALID_OPTION|MISUSE)$|ERR_PARSE_ARGS_|ERR_INVALID_(CHAR|HTTP_TOKEN|URL)$)/

export function isUsageError (error: unknown): boolean {
  return error instanceof UsageError || USAGE_CODES.test(String(Object(error).code))
}
