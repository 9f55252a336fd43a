import { execFile } from 'node:child_process'
import { join } from 'node:path'
import { promisify } from 'node:util'
import t from 'tap'
import { postgresDatabase, redisDatabase } from '../support/servers.js'
import { examplesOf, pages, SECRETS } from './examples.js'
import { userProject } from './project.js'

t.test('the examples in the docs', async t => {
  // test/orms and test/frameworks run these pages, because only they install their packages.
  const elsewhere = [join('docs/orms.md'), join('docs/run.md')]
  const examples = Object.assign({}, ...pages().filter(page => !elsewhere.includes(page)).map(examplesOf))
  t.ok(examples[join('docs/recipes.md/jwt.ts')], 'are found')
  const { folder, compile } = userProject(t, examples)
  t.same(compile(), { status: 0, errors: '' }, 'compile strictly')

  for (const path of Object.keys(examples)) {
    await t.test(path, async t => {
      const [postgres, redis] = await Promise.all([postgresDatabase(t), redisDatabase(t)])
      const env = { ...SECRETS, DATABASE_URL: postgres.url, REDIS_URL: redis.url }
      const args = [join(__dirname, 'run-example.mjs'), join(folder, path.replace(/ts$/, 'js'))]
      t.equal(await promisify(execFile)(process.execPath, args, { env, timeout: 60_000 }).then(() => null, error => error.message), null, 'runs')
    })
  }
})
