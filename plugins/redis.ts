import { once } from 'node:events'
import fastifyRedis from '@fastify/redis'
import fp from 'fastify-plugin'
import { Redis } from 'ioredis'
import { ConfigError, type Config } from './config.js'

const CONNECT_TIMEOUT_MS = 10_000

export default fp<Config>(async (app, { REDIS_URL = '' }) => {
  // We make the client ourselves. @fastify/redis would hide why it cannot connect, and hang on close in an outage.
  let client: Redis | undefined
  app.addHook('onClose', async () => client?.disconnect())
  try {
    client = new Redis(REDIS_URL, { retryStrategy: attempt => Math.min(attempt * 50, 1000) })
    await once(client, 'ready', { signal: AbortSignal.timeout(CONNECT_TIMEOUT_MS) })
  } catch (error) {
    client?.disconnect()
    const { message, code } = error as NodeJS.ErrnoException
    throw new ConfigError(`Cannot use the Redis at REDIS_URL: ${message || code}`)
  }
  client.on('error', (error: Error) => app.log.warn(`Redis connection failed: ${error.message}`))
  await app.register(fastifyRedis, { client })
}, { name: 'redis' })
