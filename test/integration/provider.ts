import { once } from 'node:events'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { json } from 'node:stream/consumers'

export interface Charge {
  id: string
  /** The provider's own idempotency key, if the caller sent one. */
  key: string | undefined
  path: string
  /** What the caller says it is paying for. */
  reference: string
}

export interface Provider {
  url: string
  /** Money that has moved. */
  charges: Charge[]
  /** Every call, the deduplicated ones too, with the charge that it got. */
  calls: Charge[]
  /** The next call to `path` for `reference` takes effect, and is never answered. Resolves once it has. */
  swallowReply (path: string, reference: string): Promise<void>
  close (): Promise<void>
}

/** A payment provider on loopback. A POST of `{ reference }` to any path charges, unless its `Idempotency-Key` has been seen. */
export async function startProvider (): Promise<Provider> {
  const charges: Charge[] = []
  const calls: Charge[] = []
  const byKey = new Map<string | undefined, Charge>()
  const traps = new Map<string, () => void>()

  const server = createServer(async (request, response) => {
    // A caller may be killed halfway through its body.
    const body = await json(request).catch(() => null) as { reference: string } | null
    if (body === null) return response.writeHead(400).end()

    const key = request.headers['idempotency-key'] as string | undefined
    const { reference } = body
    const path = request.url!
    let charge = byKey.get(key)
    if (charge === undefined) {
      charge = { id: `ch_${charges.length + 1}`, key, path, reference }
      charges.push(charge)
      if (key !== undefined) byKey.set(key, charge)
    } else if (charge.path !== path || charge.reference !== reference) {
      return response.writeHead(422).end()
    }
    calls.push(charge)

    const spring = traps.get(`${path} ${reference}`)
    traps.delete(`${path} ${reference}`)
    if (spring !== undefined) return spring()
    response.writeHead(201, { 'content-type': 'application/json' }).end(JSON.stringify({ id: charge.id }))
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')

  return {
    url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    charges,
    calls,
    swallowReply: (path, reference) => new Promise(resolve => traps.set(`${path} ${reference}`, resolve)),
    async close () {
      server.close().closeAllConnections()
      await once(server, 'close')
    }
  }
}

/** The provider's client, shaped to be called with a step's context. */
export async function callProvider (url: string, reference: string, { key, signal }: { key: string, signal?: AbortSignal }): Promise<{ id: string }> {
  const response = await fetch(url, { method: 'POST', headers: { 'idempotency-key': key }, body: JSON.stringify({ reference }), signal })
  if (!response.ok) throw new Error(`The provider answered ${response.status}`)
  return await response.json() as { id: string }
}
