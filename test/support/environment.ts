import { join } from 'node:path'

/** Removes every variable that names a database, so that no test reaches one that this run did not start. */
export function forgetDatabases (): void {
  for (const name of Object.keys(process.env)) {
    if (/^(DATABASE_URL|REDIS_URL|TEST_RUN_POSTGRES_URL|PG[A-Z_]+)$/.test(name)) delete process.env[name]
  }
}

/** tap's `before` script cannot set variables for the test files, so it leaves them in this JSON file. */
export function runSettingsPath (tapPid: number): string {
  return join(__dirname, `../../build/test-run-${tapPid}.json`)
}
