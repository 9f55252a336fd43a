import { readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { pathToFileURL } from 'node:url'
import { ROOT, userProject } from './project.js'

/** What examples read from the environment, besides their servers' URLs. */
export const SECRETS = {
  JWT_SECRET: 'jwt-secret',
  BILLING_SECRET: 'whsec_billing',
  SHIPPING_SECRET: 'whsec_shipping',
  API_KEY: 'api-key',
  IDEMPOTENCY_ENCRYPTION_KEYS: '0123456789abcdef'.repeat(4)
}

export function pages (): string[] {
  return ['.', 'docs'].flatMap(folder => readdirSync(join(ROOT, folder)).filter(name => name.endsWith('.md')).map(name => join(folder, name)))
}

/** A page's TypeScript blocks, by path: `<page>/<the name in its first comment, or its line>.ts`. Line numbers are the page's. */
export function examplesOf (page: string): Record<string, string> {
  const text = readFileSync(join(ROOT, page), 'utf8')
  const examples = {}
  for (const { 1: indent, 2: code, index } of text.matchAll(/^( *)```(?:ts|typescript)\b.*\n([^]*?)^\1```/gm)) {
    const line = text.slice(0, index).split('\n').length
    const path = join(page, /^ *\/\/ ([\w-]+\.ts)\n/.exec(code)?.[1] ?? `line-${line}.ts`)
    if (path in examples) throw new Error(`Two examples are named ${path}`)
    examples[path] = '\n'.repeat(line) + code + (new RegExp(`^${indent}(export )?const app\\b`, 'm').test(code) ? 'export { app as exampleApp }\n' : '')
  }
  return examples
}

/**
 * Gives a function that loads one of the page's named examples into this process, once. `extend` adds other plugins
 * and routes to the example's app before it starts. The app closes with the test.
 */
export function exampleLoader (t, page: string) {
  const { folder } = userProject(t, examplesOf(page))
  Object.assign(process.env, SECRETS)
  return async (t, name: string, extend?: (app) => void) => {
    const example = await import(pathToFileURL(join(folder, page, name)).href)
    t.teardown(() => example.app?.close())
    extend?.(example.app)
    await example.app?.ready()
    return example
  }
}
