// tap loads this before each test file. Its `before` script, and processes and threads that a test starts, load it too.
import { readFileSync } from 'node:fs'
import { isMainThread } from 'node:worker_threads'
import { forgetDatabases, runSettingsPath } from './environment.js'

if (isMainThread && process.argv[1]?.endsWith('.test.ts')) {
  forgetDatabases()
  Object.assign(process.env, JSON.parse(readFileSync(runSettingsPath(process.ppid), 'utf8')))

  // tap adds its loaders to every process that a test starts. Only coverage needs them, and they slow each start.
  if (process.env.TAP_DISABLE_COVERAGE === '1') {
    require('process-on-spawn').removeAllListeners()
    delete process.env.NODE_OPTIONS
  }

  // tap passes a test that asserts nothing. Under a filter that is right, since all its subtests may be left out.
  if (!process.env.TAP_GREP && process.env.TAP_ONLY !== '1') {
    require('tap').afterEach(test => {
      if (test.count === 0) throw new Error(`"${test.name}" asserts nothing`)
    })
  }
}
