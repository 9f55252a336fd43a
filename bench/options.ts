import { existsSync } from 'node:fs'
import { basename, join, resolve } from 'node:path'
import { parseArgs } from 'node:util'

export const flagsHelp = `Flags:
  --rounds N          turns that each contender takes; figures are medians (default 3 to 7, by suite)
  --seconds N         the length of a turn (default 1, and 2 in "scale" and "heap")
  --connections N     in place of the suite's own number
  --contenders A,B    only those whose name contains A or B; "plugin" is every form of this plugin
  --cases PATTERN     only the cases whose title matches, such as "first", "replay" or "1 MB.*deep"
  --build DIR         the plugin and service to measure: a built checkout, or its dist (default: this one)
  --against DIR,DIR   other builds, such as the last release, whose plugin and service take turns too
  --profile DIR       after the rounds, profile one more turn of each contender into DIR
  --postgres A=X,B=Y  settings for the Postgres server, such as shared_buffers=2GB
  --rows N            the size of the table in "scale" (default 5000000)
  --requests N        the length of the run in "heap" (default 1000000)`

export type Options = ReturnType<typeof parseOptions>

const distOf = (folder: string): string => resolve(folder, existsSync(join(folder, 'dist')) ? 'dist' : '')

export function parseOptions (args: string[]) {
  const text = { type: 'string' } as const
  const { values, positionals } = parseArgs({
    args,
    allowPositionals: true,
    options: {
      rounds: text,
      seconds: text,
      connections: text,
      contenders: text,
      cases: text,
      build: text,
      against: text,
      profile: text,
      postgres: text,
      rows: text,
      requests: text,
      help: { type: 'boolean', short: 'h' }
    }
  })

  function count (flag: Exclude<keyof typeof values, 'help'>): number | undefined {
    const value = values[flag]
    if (value === undefined) return undefined
    if (!/^[1-9]\d*$/.test(value)) throw new Error(`--${flag} takes a whole number above zero, not "${value}"`)
    return Number(value)
  }

  return {
    suites: positionals.length > 0 ? positionals : ['summary'],
    rounds: count('rounds'),
    seconds: count('seconds'),
    connections: count('connections'),
    contenders: values.contenders?.split(','),
    cases: new RegExp(values.cases ?? '', 'i'),
    build: distOf(values.build ?? join(__dirname, '../dist')),
    otherBuilds: (values.against?.split(',') ?? []).map(folder => ({ label: basename(resolve(folder)), build: distOf(folder) })),
    profile: values.profile && resolve(values.profile),
    postgresSettings: Object.fromEntries(new URLSearchParams(values.postgres?.replaceAll(',', '&'))),
    rows: count('rows') ?? 5_000_000,
    requests: count('requests') ?? 1_000_000,
    help: values.help
  }
}
