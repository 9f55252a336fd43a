import { mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs'
import { join, resolve } from 'node:path'
import ts from 'typescript'

export const nodeModules = resolve(__dirname, '../../node_modules')

/** Turns bench/app into plain JavaScript, since tsx's wrappers around imports and functions would be timed too. */
export function compileApp (target: string): void {
  const source = resolve(__dirname, '../app')
  const compilerOptions = { module: ts.ModuleKind.CommonJS, target: ts.ScriptTarget.ES2023, esModuleInterop: true }
  mkdirSync(target)
  // The libraries that we compare with are in bench/package.json. The app finds all others through NODE_PATH.
  symlinkSync(resolve(__dirname, '../node_modules'), join(target, 'node_modules'), 'junction')
  for (const file of readdirSync(source).filter(name => name.endsWith('.ts'))) {
    const { outputText } = ts.transpileModule(readFileSync(join(source, file), 'utf8'), { compilerOptions })
    writeFileSync(join(target, file.replace(/ts$/, 'js')), outputText)
  }
}
