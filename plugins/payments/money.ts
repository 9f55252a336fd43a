import { data as iso4217 } from 'currency-codes'
import { invalidRequest } from '../problems.js'

/** Below this, an amount with four decimals has at most fifteen digits, which a JSON reader's double keeps exactly. */
export const AMOUNT_LIMIT = 100_000_000_000

/** Metals, units of account and test codes. ISO 4217 gives them no minor unit, which the package reports as 0. */
const NOT_MONEY = new Set(['XAG', 'XAU', 'XBA', 'XBB', 'XBC', 'XBD', 'XDR', 'XPD', 'XPT', 'XSU', 'XTS', 'XUA', 'XXX'])

/**
 * The currencies that this service once took and ISO 4217 has withdrawn (amendments 176, 178 and 180). We keep their
 * decimals here, because earlier payments must still replay and refund after the package drops them.
 */
const WITHDRAWN = new Map([['ANG', 2], ['CUC', 2], ['BGN', 2]])

const decimalsOf = new Map([
  ...iso4217.filter(({ code }) => !NOT_MONEY.has(code)).map(({ code, digits }) => [code, digits] as const),
  ['XCG', 2], // The Caribbean guilder is newer than the package's list.
  ...WITHDRAWN
])

export const isWithdrawn = (currency: string): boolean => WITHDRAWN.has(currency)

/** Refuses an unknown currency, and an amount finer than the currency's minor unit. */
export function checkMoney (amount: number, currency: string): void {
  const decimals = decimalsOf.get(currency)
  if (decimals === undefined) {
    throw invalidRequest(`"currency" must be an ISO 4217 currency, and ${currency} is not one.`)
  }
  if (Number(amount.toFixed(decimals)) !== amount) {
    throw invalidRequest(`"amount" must have ${decimals === 0 ? 'no' : `at most ${decimals}`} decimals in ${currency}.`)
  }
}
