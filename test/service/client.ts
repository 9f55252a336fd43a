import { until } from '../support/until.js'

export interface Answer {
  status: number
  headers: Headers
  text: string
  json: any
  replayed: boolean
}

export type Client = ReturnType<typeof client>

export const acme = { amount: 49.9, recipient: 'ACME' }

export function client (url: string, secret?: string) {
  async function send (path: string, init: RequestInit = {}): Promise<Answer> {
    const response = await fetch(url + path, { ...init, headers: { ...(secret && { authorization: `Bearer ${secret}` }), ...init.headers } })
    const text = await response.text()
    const { status, headers } = response
    const json = headers.get('content-type')?.includes('json') ? JSON.parse(text) : undefined
    return { status, headers, text, json, replayed: headers.get('idempotent-replayed') === 'true' }
  }

  /** A string or a Buffer is sent as it is, anything else as JSON. */
  function post (path: string, key: string | undefined, body: unknown, init: RequestInit = {}) {
    return send(path, {
      ...init,
      method: 'POST',
      headers: { 'content-type': 'application/json', ...(key !== undefined && { 'idempotency-key': key }), ...init.headers },
      body: typeof body === 'string' || Buffer.isBuffer(body) ? body : JSON.stringify(body)
    })
  }

  return {
    url,
    send,
    post,
    as: (secret: string) => client(url, secret),
    pay: (key: string | undefined, body: unknown = acme, init?: RequestInit) => post('/payments', key, body, init),
    refund: (paymentId: string, key: string, amount: unknown) => post(`/payments/${paymentId}/refunds`, key, { amount })
  }
}

/** How the payment that `answer` made is shown when it is read or listed. */
export const asRead = (answer: Answer, amountRefunded = 0) => ({ ...answer.json, amountRefunded })

/** Retries as a client should: while the answer is 409 or 503. */
export async function settled (attempt: () => Promise<Answer>): Promise<Answer> {
  let answer!: Answer
  await until(async () => ![409, 503].includes((answer = await attempt()).status))
  return answer
}

export const times = <T>(count: number, make: (index: number) => T): T[] => Array.from({ length: count }, (_, index) => make(index))
