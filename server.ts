import closeWithGrace from 'close-with-grace'
import { buildApp } from './app.js'
import { ConfigError, loadConfig } from './plugins/config.js'

/** Under the 30 s after which Kubernetes, and our compose file, send SIGKILL. */
const SHUTDOWN_LIMIT_MS = 25_000

async function main (): Promise<void> {
  const config = loadConfig(process.env)
  const app = buildApp(config)
  await app.ready()

  closeWithGrace({ delay: SHUTDOWN_LIMIT_MS, logger: app.log }, async ({ signal, err }) => {
    app.log[err ? 'fatal' : 'info']({ signal, err }, 'shutting down')
    await app.close()
  })

  await app.listen({ host: config.HOST, port: config.PORT }).catch((error: Error) => {
    throw new ConfigError(`Cannot listen on HOST and PORT: ${error.message}`)
  })
}

main().catch((error: unknown) => {
  console.error(error instanceof ConfigError ? error.message : error)
  process.exit(1)
})
