import { setTimeout as sleep } from 'node:timers/promises'
import fp from 'fastify-plugin'

const DRAIN_MS = 250

/**
 * Closing a server closes its idle connections, which loses any request that a client has just sent on one. So we first
 * keep listening for a moment, and add `Connection: close` to every answer from then on.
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
