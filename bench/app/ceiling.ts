// The fastest that any protection could replay: Fastify sends an answer that it already holds, and checks nothing.
import { type Answer, capture, present } from './glue.js'
import type { Protection } from './settings.js'

export const protection: Protection = async app => handler => {
  const answers = new Map<string, Answer>()
  return {
    async handler (request, reply) {
      if (!answers.has(request.url)) answers.set(request.url, capture(reply, await handler.call(app, request, reply)))
      return present(reply.header('idempotent-replayed', 'true'), answers.get(request.url)!)
    }
  }
}
