import { pathToFileURL } from 'node:url'
import t from 'tap'
import { assertBringsNothingElse, assertReplays, checkout, newApp } from './new-app.js'

t.test('the last commit installs from a git URL, builds itself and replays', async t => {
  const app = await newApp(t, ['fastify', `git+${pathToFileURL(checkout)}`])
  await assertReplays(t, app)
  await assertBringsNothingElse(t, app)
})
