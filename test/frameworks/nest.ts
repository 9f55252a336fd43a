import { createHmac } from 'node:crypto'
import { freePort } from '../support/ports.js'
import { until } from '../support/until.js'
import { recipeDatabase, startRecipe } from './recipes.js'

const JWT_SECRET = 'jwt-secret'

function tokenOf (claims: object, secret = JWT_SECRET): string {
  const signed = [{ alg: 'HS256', typ: 'JWT' }, claims].map(part => Buffer.from(JSON.stringify(part)).toString('base64url')).join('.')
  return `${signed}.${createHmac('sha256', secret).update(signed).digest('base64url')}`
}

export function nestTests (t, file: string): void {
  t.test('NestJS', async t => {
    const database = await recipeDatabase(t)
    const PORT = String(await freePort())
    const app = await startRecipe(t, file, { DATABASE_URL: database.url, JWT_SECRET, PORT })

    async function order (token: string | null, key: string | null = 'k', cents: unknown = 500) {
      const response = await fetch(`http://127.0.0.1:${PORT}/orders`, {
        method: 'POST',
        headers: {
          'content-type': 'application/json',
          ...(key !== null && { 'idempotency-key': key }),
          ...(token !== null && { authorization: `Bearer ${token}` })
        },
        body: JSON.stringify({ cents })
      })
      return { status: response.status, replayed: response.headers.has('idempotent-replayed'), body: await response.json() as any }
    }

    const ann = tokenOf({ sub: 'ann' })
    const first = await order(ann)
    t.same(first, { status: 201, replayed: false, body: { id: 1, owner: 'ann', cents: 500 } })
    t.same(await order(tokenOf({ sub: 'ann', jti: 'refreshed' })), { ...first, replayed: true })

    const unauthorized = { status: 401, replayed: false, body: { message: 'Unauthorized', statusCode: 401 } }
    for (const token of [null, tokenOf({ sub: 'ann' }, 'another secret'), tokenOf({})]) t.same(await order(token), unauthorized)
    t.same(await order(tokenOf({ sub: 'bob' })), { status: 201, replayed: false, body: { id: 2, owner: 'bob', cents: 500 } })

    const exp = Math.ceil(Date.now() / 1000) + 3
    const expiring = tokenOf({ sub: 'ann', exp })
    t.equal((await order(expiring, 'expiring')).status, 201)
    await until(() => Date.now() >= exp * 1000)
    t.same(await order(expiring, 'expiring'), unauthorized, 'the very same request, once its token has expired')

    t.match(await order(ann, 'k', 600), { status: 422, body: { error: 'idempotency_key_reused' } })
    t.match(await order(ann, null), { status: 400, body: { error: 'idempotency_key_missing' } })
    t.equal((await order(ann, 'race', 'many')).status, 400)
    const race = await Promise.all(Array.from({ length: 10 }, () => order(ann, 'race')))
    t.same(race.map(({ body }) => body.id), Array(10).fill(4))
    t.same(await database.rows('SELECT count(*)::int FROM orders'), [{ count: 4 }])
    t.equal(await app.close(), 0)
  })
}
