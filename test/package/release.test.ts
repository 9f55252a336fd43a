// A rolling deploy: the release and today's code serve one store at the same time.
import t from 'tap'
import { postgresDatabase, redisDatabase } from '../support/servers.js'
import { checkOutRelease, start, TODAY } from './release.js'

for (const [kind, database] of Object.entries({ Postgres: postgresDatabase, Redis: redisDatabase })) {
  t.test(kind, { timeout: 120_000 }, async t => {
    const { url } = await database(t)
    const release = await start(t, await checkOutRelease(t), url)
    const today = await start(t, TODAY, url)

    for (const path of ['/plain', '/scoped']) {
      const first = await release.pay(path, `old${path}`)
      t.strictSame(await today.pay(path, `old${path}`), first, `${path}: the release's answer is replayed`)

      t.equal((await today.pay(path, `new${path}`)).status, 200)
      t.match(await release.pay(path, `new${path}`), { status: 503 }, `${path}: the release does not read a new record`)

      const failing = { failsOn: release.entry }
      t.equal((await release.pay(path, `released${path}`, failing)).status, 500)
      const { operationId } = (await today.pay(path, `released${path}`, failing)).body
      t.match(await release.pay(path, `released${path}`, failing), { status: 200, body: { operationId, entry: today.entry } },
        `${path}: a record that the release began stays in its format`)

      t.equal((await today.pay(path, `failed${path}`, { failsOn: today.entry })).status, 500)
      t.equal((await release.pay(path, `failed${path}`, { failsOn: today.entry })).status, 503, `${path}: the release does not run a failed request`)
    }
    t.equal((await today.pay('/plain', 'old/plain', {}, { authorization: 'Bearer b' })).status, 422, 'a record of the release is bound by its rules')

    const keys = Array.from({ length: 300 }, (_, i) => `race-${i}`)
    for (const [i, key] of keys.entries()) {
      await Promise.all((i % 2 === 0 ? [release, today, release, today] : [today, release, today, release]).map(app => app.pay(i % 3 === 0 ? '/scoped' : '/plain', key)))
    }
    const raced = await Promise.all([release, today].map(async app => (await app.runs()).filter(key => key.startsWith('race-'))))
    t.strictSame(raced.flat().sort(), keys.sort(), 'of simultaneous requests to both, one runs')
    t.ok(raced.every(won => won.length > 0), 'and each version wins some')
  })
}
