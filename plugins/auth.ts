import { hash, timingSafeEqual } from 'node:crypto'
import fp from 'fastify-plugin'
import type { Config } from './config.js'
import { Problem } from './problems.js'

declare module 'fastify' {
  interface FastifyRequest {
    account: string
  }
  interface FastifyContextConfig {
    /** The route needs no API key. */
    public?: boolean
  }
}

/** We compare digests, which all have the same length, so that timing does not reveal the length of a secret. */
const digest = (secret: string): Buffer => hash('sha256', secret, 'buffer')

export default fp<Config>(async (app, { API_KEYS }) => {
  app.decorateRequest('account', API_KEYS.length === 0 ? 'anonymous' : '')
  if (API_KEYS.length === 0) return

  const keys = API_KEYS.map(({ account, secret }) => ({ account, digest: digest(secret) }))

  app.addHook('onRequest', (request, reply, done) => {
    if (request.is404 || request.routeOptions.config.public) return done()

    const offered = digest(/^Bearer +(\S+)$/i.exec(request.headers.authorization ?? '')?.[1] ?? '')
    // `filter` compares every key, so the time taken does not show which one matched.
    const [match] = keys.filter(key => timingSafeEqual(key.digest, offered))
    if (match === undefined) {
      reply.header('www-authenticate', 'Bearer')
      return done(new Problem(401, 'unauthorized', 'Send a valid API key as "Authorization: Bearer <secret>".'))
    }
    request.account = match.account
    done()
  })
}, { name: 'auth' })
