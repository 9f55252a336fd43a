import t from 'tap'
import { backend, startApp } from './harness.js'

t.test('/docs describes the key, the refusals and the bearer token, and loads nothing from elsewhere', async t => {
  const api = await startApp(t, { ...(await backend(t, 'postgres')).env, API_KEYS: 'alice:secret' })
  const { paths, security } = (await api.send('/docs/json')).json
  t.strictSame(security, [{ apiKey: [] }])
  for (const path of ['/payments', '/payments/{id}/refunds']) {
    const { parameters, responses } = paths[path].post
    t.match(parameters.filter((parameter: any) => parameter.in === 'header'), [{ name: /^idempotency-key$/i, required: true }])
    t.hasProps(responses, ['201', '409', '422'])
  }

  const root = await api.send('/', { redirect: 'manual' })
  t.strictSame([root.status, root.headers.get('location')], [302, '/docs'], '/ leads there, without an API key')

  const assets = [...(await api.send('/docs')).text.matchAll(/(?:src|href)="([^"]+)"/g)].map(([, link]) => new URL(link!, `${api.url}/docs`))
  t.ok(assets.length > 2)
  t.strictSame(assets.filter(asset => asset.origin !== api.url), [])
  for (const asset of assets) t.equal((await api.send(asset.pathname)).status, 200, asset.pathname)
})
