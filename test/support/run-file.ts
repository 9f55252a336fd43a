import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { type FinalResults, Parser, type Result } from 'tap-parser'

const FILE_TIMEOUT_S = 300

export interface FileResult {
  passed: number
  failed: number
  output: string
}

/** Runs one tap file in a process of its own and counts its assertions. A skip is a failure, and so is a test that asserts nothing. */
export async function runFile (file: string): Promise<FileResult> {
  const child = spawn(process.execPath, ['--import', 'tsx', file], {
    env: { ...process.env, TAP_TIMEOUT: String(FILE_TIMEOUT_S) },
    stdio: ['ignore', 'pipe', 'pipe'],
    // tap reports its own timeout first; this ends a process that is stuck after its last test.
    timeout: (FILE_TIMEOUT_S + 15) * 1000,
    killSignal: 'SIGKILL'
  })
  const result: FileResult = { passed: 0, failed: 0, output: '' }
  for (const stream of [child.stdout, child.stderr]) stream.setEncoding('utf8').on('data', text => { result.output += text })

  const parser = new Parser()
  parser.on('result', ({ ok, skip, todo }: Result) => ok && !skip && !todo ? result.passed++ : result.failed++)
  parser.on('child', function watch (test: Parser) {
    test.on('child', watch).on('complete', ({ count }: FinalResults) => {
      if (count > 0) return
      result.failed++
      result.output += `# "${test.name}" asserts nothing\n`
    })
  })
  child.stdout.pipe(parser)
  const [[code, signal], [tap]] = await Promise.all([once(child, 'close'), once(parser, 'complete') as Promise<FinalResults[]>])

  if (result.failed === 0 && (code !== 0 || !tap?.ok || result.passed === 0)) {
    result.failed = 1
    result.output += `\nThe file ended with ${signal ?? `exit code ${code}`} after ${result.passed} assertions.\n`
  }
  return result
}
