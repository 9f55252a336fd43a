/** Sends one payment twice over a socket, then once without credentials, and prints what came back. */
module.exports = async function payTwice (Fastify, idempotencyPlugin) {
  const app = Fastify()
  let payments = 0
  const authenticate = async (request, reply) => {
    if (request.headers['x-user'] !== 'known') return reply.code(401).send({})
  }

  // Not awaited, so the routes exist before the plugin loads: the case that leans most on Fastify's internals.
  app.register(idempotencyPlugin, { store: 'memory' })
  app.post('/payments', { preHandler: authenticate }, async (request, reply) => reply.code(201).send({ payment: ++payments }))
  const origin = await app.listen({ host: '127.0.0.1', port: 0 })

  const answers = []
  for (const user of ['known', 'known', 'stranger']) {
    const response = await fetch(`${origin}/payments`, {
      method: 'POST',
      headers: { 'content-type': 'application/json', 'idempotency-key': 'order-1', 'x-user': user },
      body: '{"amount":10}'
    })
    answers.push([response.status, response.headers.get('idempotent-replayed'), await response.text()])
  }
  await app.close()
  console.log(JSON.stringify(answers))
}
