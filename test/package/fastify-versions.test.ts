// The plugin edits Fastify's routes, so its own tests run on the oldest Fastify that it accepts and on the newest.
import { cpSync, mkdirSync, symlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import t from 'tap'
import { peerDependencies } from '../../package.json'
import { checkout, run, tempFolder } from './new-app.js'

const EVERYWHERE = ['plugin/registering', 'plugin/handlers', 'plugin/failures', 'plugin/callers', 'plugin/same-bytes', 'resume/resume']
// These rely on `handlerTimeout`, or on Fastify surviving a second answer, which 5.0.0 does not have.
const NEWEST_ONLY = ['plugin/interruptions', 'plugin/identity', 'plugin/races', 'plugin/transactions']

const VERSIONS = {
  [peerDependencies.fastify.replace('^', '')]: EVERYWHERE,
  [peerDependencies.fastify]: [...EVERYWHERE, ...NEWEST_ONLY]
}

for (const [version, files] of Object.entries(VERSIONS)) {
  t.test(`fastify@${version}`, { timeout: 240_000 }, async t => {
    // Node finds this Fastify first, and every other package one folder up.
    const parent = tempFolder(t)
    const project = join(parent, 'project')
    symlinkSync(join(checkout, 'node_modules'), join(parent, 'node_modules'))
    mkdirSync(project)
    writeFileSync(join(project, 'package.json'), '{ "private": true }')
    for (const folder of ['lib', 'test/plugin', 'test/resume', 'test/support', 'test/integration']) cpSync(join(checkout, folder), join(project, folder), { recursive: true })
    await run(project, 'npm', 'install', '--no-audit', '--no-fund', `fastify@${version}`)
    t.match(await run(project, process.execPath, '-p', 'require.resolve("fastify")'), join('project', 'node_modules'))

    for (const file of files) await t.resolves(run(project, process.execPath, '--import', 'tsx', `test/${file}.test.ts`), file)
  })
}
