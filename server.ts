import closeWithGrace from 'close-with-grace'
import { buildApp } from './app.js'
import { ConfigError, loadConfig } from './plugins/config.js'

/** Kubernetes and our compose file send SIGKILL after 30 s, so we stop waiting before then. */
const SHUTDOWN_LIMIT_MS = 25_000
const STOP_SIGNALS = ['SIGINT', 'SIGTERM'] as const

async function main (): Promise<void> {
  const config = loadConfig(process.env)
  const app = buildApp(config)
  await app.ready()

  const options = { delay: SHUTDOWN_LIMIT_MS, logger: app.log, skip: [...STOP_SIGNALS] }
  const shutdown = closeWithGrace(options, async ({ err }) => {
    app.log[err ? 'fatal' : 'info']({ err }, 'shutting down')
    await app.close()
  })
  // close-with-grace exits at a second signal, and one Ctrl-C can arrive twice: from the terminal, and from npm.
  // So we listen for these signals ourselves.
  const stopped = new Promise(resolve => { for (const signal of STOP_SIGNALS) process.on(signal, resolve) })
  stopped.then(shutdown.close)

  await app.listen({ host: config.HOST, port: config.PORT }).catch((error: Error) => {
    throw new ConfigError(`Cannot listen on HOST and PORT: ${error.message}`)
  })
}

main().catch((error: unknown) => {
  console.error(error instanceof ConfigError ? error.message : error)
  process.exit(1)
})
