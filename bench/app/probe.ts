// Preloaded into every server process, the payments service too, to answer the benchmark's questions over IPC.
import { writeFile } from 'node:fs/promises'
import { Session } from 'node:inspector/promises'
import { setTimeout as sleep } from 'node:timers/promises'

/** `inSteps` counts the handlers that are still in the steps before their payment. */
export const counters = { executions: 0, inSteps: 0 }

const inspector = new Session()

const commands = {
  async executions () {
    while (counters.inSteps > 0) await sleep(10)
    return counters.executions
  },

  async memory () {
    // The second pass frees the buffers that the first found dead.
    globalThis.gc!()
    globalThis.gc!()
    return process.memoryUsage()
  },

  async startProfile () {
    inspector.connect()
    await inspector.post('Profiler.enable')
    await inspector.post('Profiler.start')
  },

  async stopProfile (file: string) {
    const { profile } = await inspector.post('Profiler.stop')
    inspector.disconnect()
    await writeFile(file, JSON.stringify(profile))
  }
}

export type Commands = typeof commands

process.on('message', async ({ command, argument }: { command: keyof Commands, argument: string }) => {
  process.send!({ result: await commands[command](argument) })
})
process.on('disconnect', () => process.exit())
