import t from 'tap'
import { backend, startApp } from './harness.js'

t.test('pages hold every payment once, newest first, while new ones arrive', async t => {
  const db = await backend(t, 'postgres')
  const api = await startApp(t, db.env)
  t.strictSame((await api.send('/payments')).json, { data: [], nextCursor: null })

  // Runs of equal timestamps, microseconds apart, fall across the page boundaries.
  await db.sql(`INSERT INTO payments (account, amount, currency, recipient, created_at)
    SELECT 'anonymous', n, 'USD', 'ACME', '2020-01-01'::timestamptz + (n / 5) * interval '1 microsecond' FROM generate_series(1, 42) n`)
  const expected = (await db.sql('SELECT id FROM payments ORDER BY created_at DESC, id DESC')).map(row => row.id)
  t.equal((await api.send('/payments')).json.data.length, 20)

  const pages: string[][] = []
  for (let after = ''; after !== '&cursor=null';) {
    const { data, nextCursor } = (await api.send(`/payments?limit=7${after}`)).json
    pages.push(data.map((payment: any) => payment.paymentId))
    after = `&cursor=${nextCursor}`
    await api.pay(`k${pages.length}`)
  }
  t.strictSame(pages.flat(), expected)
  t.equal(pages.length, 6, 'a full last page is not followed by an empty one')

  for (const query of ['limit=0', 'limit=101', 'limit=1.5', 'limit=', 'limit=1&limit=2', 'cursor=x', `cursor=${crypto.randomUUID()}`, 'offset=5']) {
    t.match(await api.send(`/payments?${query}`), { status: 400, json: { detail: `"${query.split('=')[0]}"` } }, query)
  }
})
