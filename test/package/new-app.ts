import { execFile } from 'node:child_process'
import { cpSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { promisify } from 'node:util'
import service from '../../deploy/package.json'
import plugin from '../../package.json'

export const checkout = join(__dirname, '../..')

// npm passes its own project's settings to scripts, and a user's shell has none of them.
const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !/^npm_(package_|lifecycle_|config_local_prefix)/.test(name)))

export async function run (cwd: string, command: string, ...args: string[]) {
  try {
    return (await promisify(execFile)(command, args, { cwd, env })).stdout
  } catch (error) {
    throw new Error(`${error.message}${error.stdout}`)
  }
}

export function tempFolder (t) {
  const folder = mkdtempSync(join(tmpdir(), 'idempotency-package-'))
  t.teardown(() => rmSync(folder, { recursive: true, force: true }))
  return folder
}

/** An app outside the checkout, with the files of ./app and only these packages. */
export async function newApp (t, packages: string[]) {
  const app = tempFolder(t)
  cpSync(join(__dirname, 'app'), app, { recursive: true })
  writeFileSync(join(app, 'package.json'), '{ "private": true }')
  await run(app, 'npm', 'install', '--no-audit', '--no-fund', ...packages)
  return app
}

export async function assertReplays (t, app: string) {
  for (const entry of ['by-import.mjs', 'by-require.cjs']) {
    t.same(JSON.parse(await run(app, process.execPath, entry)), [
      [201, null, '{"payment":1}'],
      [201, 'true', '{"payment":1}'],
      [401, null, '{}']
    ], entry)
  }
}

export async function assertBringsNothingElse (t, app: string) {
  const namesOf = async (selector: string) => JSON.parse(await run(app, 'npm', 'query', selector)).map(({ name }) => name)
  const ofFastify = new Set(await namesOf('#fastify, #fastify *'))
  const added = (await namesOf(':root *')).filter(name => !ofFastify.has(name))
  t.same(added.filter(name => !(name in plugin.dependencies)), [plugin.name], 'only what the plugin declares')
  t.same(added.filter(name => name in service.dependencies), [], 'no driver, and nothing of the service')
}
