import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import t from 'tap'
import { userProject } from '../docs/project.js'

const usage = readFileSync(join(__dirname, 'usage.ts'), 'utf8')

// One at a time, so that neither entry can lean on the other's additions to Fastify's types.
for (const [loader, file] of [['import', 'usage.mts'], ['require', 'usage.cts']]) {
  t.test(`the published types, by ${loader}`, async t => {
    t.same(userProject(t, { [file]: usage }).compile(), { status: 0, errors: '' })
  })
}
