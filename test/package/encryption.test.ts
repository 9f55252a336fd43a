// A rolling deploy that also turns encryption on: the release and today's code serve one store at the same time.
import { randomBytes } from 'node:crypto'
import t from 'tap'
import { postgresDatabase, redisDatabase } from '../support/servers.js'
import { checkOutRelease, start, TODAY } from './release.js'

t.setTimeout(240_000)

for (const [kind, database] of Object.entries({ Postgres: postgresDatabase, Redis: redisDatabase })) {
  t.test(kind, { timeout: 120_000 }, async t => {
    const { url } = await database(t)
    // With these options a retry runs after a failure, unless the record stops it.
    const release = await start(t, await checkOutRelease(t), url, { onAbandoned: 'rerun' })
    const today = await start(t, TODAY, url, { onAbandoned: 'rerun', encryptionKeys: [randomBytes(32)] })

    const old = await release.pay('/plain', 'old')
    t.strictSame(await today.pay('/plain', 'old'), old, "the release's answer is replayed")

    t.equal((await today.pay('/plain', 'new')).status, 200)
    t.equal((await release.pay('/plain', 'new')).status, 503, 'an encrypted answer')
    t.equal((await today.pay('/plain', 'failed', { failsOn: TODAY })).status, 500)
    t.equal((await release.pay('/plain', 'failed', { failsOn: TODAY })).status, 503, 'an encrypted step')

    const finished = { failsOn: release.entry }
    t.equal((await release.pay('/plain', 'finished', finished)).status, 500)
    const answer = await today.pay('/plain', 'finished', finished)
    t.equal(answer.status, 200)
    t.equal((await release.pay('/plain', 'finished', finished)).status, 503, 'an encrypted answer in a record of format 1')
    t.strictSame(await today.pay('/plain', 'finished', finished), answer)

    const extended = { failsOn: [release.entry, TODAY], secondStepOn: TODAY }
    t.equal((await release.pay('/plain', 'extended', extended)).status, 500)
    t.equal((await today.pay('/plain', 'extended', extended)).status, 500)
    t.equal((await release.pay('/plain', 'extended', extended)).status, 503, 'an encrypted step in a record of format 1')
    t.equal((await today.pay('/plain', 'extended', extended)).status, 500, 'the release did not take that record over')

    t.strictSame(await release.runs(), ['old', 'finished', 'extended'], 'the release ran only the requests that it began')
    t.strictSame(await today.runs(), ['new', 'failed', 'finished', 'extended', 'extended'])
  })
}
