import { setTimeout as sleep } from 'node:timers/promises'
import fp from 'fastify-plugin'

const DRAIN_MS = 250

/**
 * Closing a server cuts its idle connections, and with them any request that is already on its way.
 * So for a moment before that, and from then on, every answer tells its client to hang up.
 */
export default fp(async app => {
  let draining = false

  app.addHook('onSend', (_request, reply, payload, done) => {
    if (draining) reply.raw.setHeader('connection', 'close')
    done(null, payload)
  })

  app.addHook('preClose', async () => {
    draining = true
    if (app.server.listening) await sleep(DRAIN_MS)
  })
}, { name: 'drain' })
