import { data as iso4217 } from 'currency-codes'
import { invalidRequest } from '../problems.js'

/** Eleven digits and at most four decimals make fifteen, all of which a JSON reader's double keeps. */
export const AMOUNT_LIMIT = 100_000_000_000

/** Metals, units of account and test codes. ISO 4217 gives them no minor unit, which the package reports as 0. */
const NOT_MONEY = new Set(['XAG', 'XAU', 'XBA', 'XBB', 'XBC', 'XBD', 'XDR', 'XPD', 'XPT', 'XSU', 'XTS', 'XUA', 'XXX'])

const decimalsOf = new Map(iso4217.filter(({ code }) => !NOT_MONEY.has(code)).map(({ code, digits }) => [code, digits]))
  .set('XCG', 2) // The Caribbean guilder is newer than the package's list.

/** Refuses an unknown currency, and an amount finer than the currency's minor unit. */
export function checkMoney (amount: number, currency: string): void {
  const decimals = decimalsOf.get(currency)
  if (decimals === undefined) throw invalidRequest(`"currency" must be an ISO 4217 currency, and ${currency} is not one.`)
  if (Number(amount.toFixed(decimals)) !== amount) {
    throw invalidRequest(`"amount" must have ${decimals === 0 ? 'no' : `at most ${decimals}`} decimals in ${currency}.`)
  }
}
