import { fork } from 'node:child_process'
import { once } from 'node:events'
import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { createInterface } from 'node:readline'
import { examplesOf } from '../docs/examples.js'
import { ROOT, userProject } from '../docs/project.js'
import { pgPool } from '../support/clients.js'
import { postgresDatabase } from '../support/servers.js'
import manifest from './package.json'

const PAGE = 'docs/run.md'

/** Builds the page's code blocks as a reader's project. It returns a function that gives a recipe's compiled file. */
export function buildRecipes (t): (name: string) => string {
  const { folder, compile } = userProject(t, examplesOf(PAGE))
  // Nest pins its own Fastify, and the plugin's types must extend that copy.
  for (const name of ['fastify', ...Object.keys(manifest.devDependencies)]) {
    const link = join(folder, 'node_modules', name)
    mkdirSync(dirname(link), { recursive: true })
    symlinkSync(join(__dirname, 'node_modules', name), link)
  }
  const settingsFile = join(folder, 'tsconfig.json')
  const settings = JSON.parse(readFileSync(settingsFile, 'utf8'))
  Object.assign(settings.compilerOptions, { experimentalDecorators: true, emitDecoratorMetadata: true })
  writeFileSync(settingsFile, JSON.stringify(settings))

  t.same(compile(), { status: 0, errors: '' }, 'the recipes compile strictly')
  return name => join(folder, PAGE, `${name}.js`)
}

/** A new database with the page's tables. They have no unique index that could hide a second run. */
export async function recipeDatabase (t) {
  const { url } = await postgresDatabase(t)
  const pool = pgPool(t, url)
  await pool.query(readFileSync(join(ROOT, PAGE), 'utf8').split('```sql\n')[1].split('```')[0])
  const rows = async (sql: string) => (await pool.query(sql)).rows

  return {
    url,
    pool,
    rows,
    /** Stops every write to a table until the function that this resolves to is called. */
    async blockWrites (table: string) {
      const client = await pool.connect()
      await client.query(`BEGIN; LOCK ${table} IN SHARE MODE`)
      return () => client.query('COMMIT').then(() => client.release())
    },
    /** The `PGAPPNAME` of a process whose write to this table is blocked. */
    async blockedWriter (table: string): Promise<string | undefined> {
      const [writer] = await rows(`SELECT application_name FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock' AND query LIKE 'INSERT INTO ${table}%'`)
      return writer?.application_name
    }
  }
}

/** Runs a recipe in a process of its own, and resolves once it has loaded. */
export async function startRecipe (t, file: string, env: Record<string, string>) {
  const child = fork(join(__dirname, 'recipe-process.mjs'), [file], {
    env, execArgv: [], stdio: ['ignore', 'pipe', 'inherit', 'ipc']
  })
  const exited = once(child, 'exit')
  const kill = () => child.kill('SIGKILL') && exited
  t.teardown(kill)
  const logs = []
  createInterface(child.stdout).on('line', line => line.startsWith('{') && logs.push(JSON.parse(line)))
  await Promise.race([once(child, 'message'), exited.then(() => { throw new Error(`${file} ended`) })])

  return {
    logs,
    kill,
    startClock: () => child.send('start the clock'),
    /** Closes the app, and resolves to the exit code once nothing keeps its process alive. */
    async close () {
      child.send('close')
      return (await exited)[0]
    }
  }
}
