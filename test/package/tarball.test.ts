import { copyFileSync } from 'node:fs'
import { join } from 'node:path'
import t from 'tap'
import { findOnPath, required } from '../support/binaries.js'
import { assertBringsNothingElse, assertReplays, checkout, newApp, run, tempFolder } from './new-app.js'

const tool = (name: string) => required(findOnPath(name, [__dirname, checkout].map(folder => join(folder, 'node_modules/.bin'))), name)

t.test('the packed tarball', async t => {
  const folder = tempFolder(t)
  const [packed] = JSON.parse(await run(checkout, 'npm', 'pack', '--json', '--foreground-scripts=false', '--pack-destination', folder))
  const tarball = join(folder, packed.filename)

  await t.test('holds the library and nothing of the service', async t => {
    t.same(packed.files.map(({ path }) => path).filter(path => !path.startsWith('dist/lib/')).sort(), ['LICENSE', 'README.md', 'package.json'])
  })

  await t.test('is clean under publint and are-the-types-wrong', async t => {
    await t.resolves(run(folder, tool('publint'), 'run', '--strict', tarball))
    t.match(await run(folder, tool('attw'), tarball), 'No problems found')
  })

  await t.test('works in a new app that has no driver', async t => {
    const app = await newApp(t, ['fastify', tarball])
    await assertReplays(t, app)
    await assertBringsNothingElse(t, app)
    t.match(await run(app, join(app, 'node_modules/.bin/fastify-idempotency-key'), '--help'), /usage/i, 'the command line program starts')

    await run(app, 'npm', 'install', '--no-audit', '--no-fund', '@types/node@20')
    const sources = ['typed.mts', 'typed.cts']
    for (const source of sources) copyFileSync(join(app, 'typed.ts'), join(app, source))
    t.equal(await run(app, tool('tsc'), '--noEmit', '--strict', '--module', 'node16', ...sources), '', 'its types compile, declarations included')
  })
})
