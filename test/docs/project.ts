import { spawnSync } from 'node:child_process'
import { cpSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { dirname, join, resolve } from 'node:path'

export const ROOT = resolve(__dirname, '../..')

/**
 * A user's project with these files and the built package installed. It lies under this folder, so it also finds the
 * packages of test/docs/package.json and those of the checkout.
 */
export function userProject (t, files: Record<string, string>) {
  mkdirSync(join(__dirname, 'build'), { recursive: true })
  const folder = mkdtempSync(join(__dirname, 'build', 'project-'))
  t.teardown(() => rmSync(folder, { recursive: true }))
  for (const path of ['package.json', 'dist/lib']) cpSync(join(ROOT, path), join(folder, 'node_modules/fastify-idempotency-key', path), { recursive: true })

  const compilerOptions = { strict: true, noUncheckedIndexedAccess: true, module: 'NodeNext', target: 'ES2023', lib: ['ES2023'], types: ['node'], skipLibCheck: true }
  const settings = { 'package.json': '{"type":"module"}', 'tsconfig.json': JSON.stringify({ compilerOptions }) }
  for (const [path, text] of Object.entries({ ...settings, ...files })) {
    mkdirSync(dirname(join(folder, path)), { recursive: true })
    writeFileSync(join(folder, path), text)
  }

  return {
    folder,
    /** Writes each file's JavaScript beside it. */
    compile () {
      const { status, stdout, stderr } = spawnSync(process.execPath, [require.resolve('typescript/bin/tsc')], { cwd: folder, encoding: 'utf8' })
      return { status, errors: stdout + stderr }
    }
  }
}
