import { setTimeout as sleep } from 'node:timers/promises'

/** Polls until `condition` gives something truthy, and returns that. */
export async function until<T> (condition: () => T | Promise<T>, limitMs = 20_000): Promise<Exclude<T, false | null | undefined>> {
  const deadline = performance.now() + limitMs
  for (;;) {
    const value = await condition()
    if (value) return value as Exclude<T, false | null | undefined>
    if (performance.now() > deadline) throw new Error(`Still false after ${limitMs} ms: ${condition}`)
    await sleep(20)
  }
}
