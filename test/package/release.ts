import { fork } from 'node:child_process'
import { once } from 'node:events'
import { symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { checkout, run, tempFolder } from './new-app.js'

const RELEASE = '222893d'

export const TODAY = join(checkout, 'lib/index.ts')

/** Unpacks the release, and resolves to the entry of its library. */
export async function checkOutRelease (t) {
  const folder = tempFolder(t)
  await run(checkout, 'git', 'archive', '--output', join(folder, 'release.tar'), RELEASE)
  await run(folder, 'tar', '-xf', 'release.tar')
  symlinkSync(join(checkout, 'node_modules'), join(folder, 'node_modules'))
  return join(folder, 'lib/index.ts')
}

export async function start (t, entry: string, url: string, options = {}) {
  const child = fork(join(__dirname, 'release-app.cjs'), [entry, url, JSON.stringify(options)], { execArgv: ['--import', 'tsx'] })
  const exited = once(child, 'exit')
  t.teardown(() => child.kill('SIGKILL') && exited)
  const [origin] = await Promise.race([once(child, 'message'), exited.then(() => { throw new Error(`${entry} did not start.`) })])
  return {
    entry,
    runs: async () => await (await fetch(`${origin}/runs`)).json() as string[],
    async pay (path: string, key: string, body = {}, headers = {}) {
      const allHeaders = { 'content-type': 'application/json', 'idempotency-key': key, authorization: 'Bearer a', 'x-tenant-id': 'a', ...headers }
      const response = await fetch(origin + path, { method: 'POST', headers: allHeaders, body: JSON.stringify(body) })
      return { status: response.status, body: await response.json() as any }
    }
  }
}
