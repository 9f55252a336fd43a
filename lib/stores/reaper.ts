// While there is a backlog, the reaper rests this many times as long as it works.
const REST_RATIO = 9

/** Calls `reapBatch` about every `intervalMs`, and sooner while it resolves to true. Returns a stop function. */
export function startReaper (
  reapBatch: () => Promise<boolean>, intervalMs: number, onError: (error: unknown) => void
): () => Promise<void> {
  let timer: NodeJS.Timeout | undefined
  let pass: Promise<void> | undefined
  let stopped = false

  // The interval is random, so that instances that started together do not reap together.
  const idleMs = (): number => intervalMs * (0.5 + Math.random() / 2)

  function schedule (delayMs: number): void {
    if (!stopped) timer = setTimeout(() => { pass = reap() }, delayMs).unref()
  }

  async function reap (): Promise<void> {
    const startedAtMs = performance.now()
    try {
      const hasBacklog = await reapBatch()
      schedule(hasBacklog ? Math.min(intervalMs, (performance.now() - startedAtMs) * REST_RATIO) : idleMs())
    } catch (error) {
      onError(error)
      schedule(idleMs())
    }
  }

  schedule(idleMs())
  return async () => {
    stopped = true
    clearTimeout(timer)
    await pass
  }
}
