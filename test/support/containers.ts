import { spawnSync } from 'node:child_process'
import type { ServerControl } from './server.js'

/** Asked once in a run: child processes inherit the answer. `TEST_SERVERS=local` keeps Docker out. */
export function dockerAnswers (): boolean {
  process.env.TEST_SERVERS ??= spawnSync('docker', ['version'], { stdio: 'ignore', timeout: 10_000 }).status === 0 ? 'docker' : 'local'
  return process.env.TEST_SERVERS === 'docker'
}

export interface ContainerSpec {
  image: string
  command: string[]
  environment?: Record<string, string>
  containerPort: number
  port: number
  /** A command, run in the container, that succeeds once the server takes requests. */
  ready: string
}

export async function startContainer (spec: ContainerSpec): Promise<ServerControl> {
  const { GenericContainer, Wait, getContainerRuntimeClient } = await import('testcontainers')

  class LoopbackContainer extends GenericContainer {
    // The servers have no password, and testcontainers would publish them on every interface.
    protected override async beforeContainerCreated (): Promise<void> {
      this.hostConfig.PortBindings = { [`${spec.containerPort}/tcp`]: [{ HostIp: '127.0.0.1', HostPort: String(spec.port) }] }
    }
  }

  const started = await new LoopbackContainer(spec.image)
    .withCommand(spec.command)
    .withEnvironment(spec.environment ?? {})
    .withExposedPorts({ container: spec.containerPort, host: spec.port })
    .withWaitStrategy(Wait.forSuccessfulCommand(spec.ready))
    .start()
  const container = (await getContainerRuntimeClient()).container.getById(started.getId())
  const isRunning = async (): Promise<boolean> => (await container.inspect()).State.Running

  return {
    async halt ({ kill = false } = {}) {
      if (!await isRunning()) return
      await (kill ? container.kill() : container.stop())
      await container.wait()
    },
    async resume () {
      if (!await isRunning()) await started.restart()
    },
    async stop () {
      await started.stop()
    }
  }
}
