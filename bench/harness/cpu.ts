import { readdirSync, readFileSync } from 'node:fs'

// Linux reports CPU time in hundredths of a second, whatever the kernel's own tick.
const MICROS_PER_TICK = 10_000

function readStat (pid: number | string) {
  try {
    const [, name = '', rest = ''] = /\((.*)\) (.*)/.exec(readFileSync(`/proc/${pid}/stat`, 'utf8'))!
    const fields = rest.split(' ').map(Number)
    // User and system time: its own, then that of the children that have ended.
    return { name, parent: fields[1], ticks: fields.slice(11, 15).reduce((sum, ticks) => sum + ticks) }
  } catch {
    return undefined
  }
}

/** The CPU time of a process so far. NaN where there is no /proc. */
export const processCpuMicros = (pid: number): number => (readStat(pid)?.ticks ?? NaN) * MICROS_PER_TICK

/** The CPU time of the Postgres server that a backend belongs to. NaN when it is out of sight, as in a container. */
export function postgresCpuMicros (backendPid: number): number {
  const backend = readStat(backendPid)
  if (backend?.name !== 'postgres') return NaN
  const children = readdirSync('/proc').filter(entry => /^\d+$/.test(entry)).map(readStat).filter(stat => stat?.parent === backend.parent)
  return children.reduce((micros, stat) => micros + stat!.ticks * MICROS_PER_TICK, processCpuMicros(backend.parent!))
}
