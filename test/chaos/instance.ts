import { type ChildProcess, fork } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { type FaultProxy, startFaultProxy } from '../support/fault-proxy.js'
import { freePort } from '../support/ports.js'
import { until } from '../support/until.js'

const START_LIMIT_MS = 90_000
const OUTPUT_KEPT = 4000

/** One process of the service, on a port that outlives it, with a proxy on each of its links to a server. */
export class Instance {
  readonly crashes: string[] = []
  #process: ChildProcess
  #output = ''

  private constructor (readonly port: number, readonly links: FaultProxy[], private readonly env: NodeJS.ProcessEnv) {
    // A frozen process would not notice that its parent has gone.
    process.on('exit', this.#signalKill)
  }

  /** `servers` holds URLs by the name of their variable. */
  static async create (servers: Record<string, string>, env: NodeJS.ProcessEnv): Promise<Instance> {
    const links = await Promise.all(Object.values(servers).map(startFaultProxy))
    const urls = Object.fromEntries(Object.keys(servers).map((name, index) => [name, links[index].url]))
    const port = await freePort()
    return new Instance(port, links, { ...env, ...urls, PORT: String(port) })
  }

  /** The service refuses to start while a server is down, so this tries again, as a supervisor would. */
  async start (): Promise<void> {
    await until(() => this.#launch(), START_LIMIT_MS).catch(() => {
      throw new Error(`The service did not start:\n${this.#output}`)
    })
  }

  async kill (): Promise<void> {
    const child = this.#process
    if (child?.exitCode !== null || child.signalCode !== null) return
    child.off('close', this.#onCrash)
    this.#signalKill()
    await once(child, 'exit')
  }

  freeze (): void {
    this.#process.kill('SIGSTOP')
  }

  thaw (): void {
    this.#process.kill('SIGCONT')
  }

  async close (): Promise<void> {
    await this.kill()
    process.off('exit', this.#signalKill)
    await Promise.all(this.links.map(link => link.close()))
  }

  #launch (): Promise<boolean> {
    const child = this.#process = fork(join(__dirname, 'service.ts'), {
      execArgv: ['--import', 'tsx'], env: this.env, stdio: ['ignore', 'ignore', 'pipe', 'ipc']
    })
    this.#output = ''
    child.stderr.on('data', chunk => { this.#output = (this.#output + chunk).slice(-OUTPUT_KEPT) })
    return new Promise(resolve => {
      child.once('close', () => resolve(false))
      child.once('message', () => {
        child.once('close', this.#onCrash)
        resolve(true)
      })
    })
  }

  readonly #signalKill = () => { this.#process?.kill('SIGKILL') }
  readonly #onCrash = () => { this.crashes.push(this.#output) }
}
