import { resolve } from 'node:path'
import { parseArgs } from 'node:util'

export const flagsHelp = `Flags:
  --rounds N          turns that each contender takes; figures are medians (default 5; 3 in payloads and scale)
  --seconds N         the length of a turn (default 2; 1 for small payloads)
  --connections N     in place of the suite's own number
  --contenders A,B    only those whose name contains A or B; "plugin" is every form of this plugin
  --cases PATTERN     only the cases whose title matches, such as "first", "replay" or "1 MB.*deep"
  --build DIR[,DIR]   the compiled plugin and service (default dist); several builds take turns
  --profile DIR       after the rounds, profile one more turn of each contender into DIR
  --postgres A=X,B=Y  settings for the Postgres server, such as shared_buffers=2GB
  --rows N            the size of the table in "scale" (default 5000000)
  --requests N        the length of the run in "heap" (default 1000000)`

export type Options = ReturnType<typeof parseOptions>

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
    suites: positionals.length > 0 ? positionals : ['redis', 'postgres', 'transactional'],
    rounds: count('rounds'),
    seconds: count('seconds'),
    connections: count('connections'),
    contenders: values.contenders?.split(','),
    cases: new RegExp(values.cases ?? '', 'i'),
    builds: (values.build ?? resolve(__dirname, '../dist')).split(',').map(folder => resolve(folder)),
    profile: values.profile && resolve(values.profile),
    postgresSettings: Object.fromEntries(new URLSearchParams(values.postgres?.replaceAll(',', '&'))),
    rows: count('rows') ?? 5_000_000,
    requests: count('requests') ?? 1_000_000,
    help: values.help
  }
}
