import swagger from '@fastify/swagger'
import swaggerUi from '@fastify/swagger-ui'
import fp from 'fastify-plugin'
import type { Config } from './config.js'

export default fp<Config>(async (app, { API_KEYS }) => {
  await app.register(swagger, {
    openapi: {
      openapi: '3.1.0',
      tags: [{ name: 'payments' }, { name: 'refunds' }, { name: 'operations' }],
      info: {
        title: 'Payments',
        version: '1',
        description: 'Send each POST with an `Idempotency-Key` that you choose. If you repeat the request, ' +
          'it takes effect once and you get the first answer.'
      },
      ...(API_KEYS.length > 0 && {
        components: { securitySchemes: { apiKey: { type: 'http', scheme: 'bearer' } } },
        security: [{ apiKey: [] }]
      })
    }
  })

  await app.register(async pages => {
    pages.addHook('onRoute', route => {
      route.config = { ...route.config, public: true }
    })
    pages.get('/', { schema: { hide: true } }, (_request, reply) => reply.redirect('/docs'))
    await pages.register(swaggerUi, {
      routePrefix: '/docs',
      theme: { title: 'Payments API' },
      uiConfig: { layout: 'BaseLayout', tryItOutEnabled: true }
    })
  })
}, { name: 'docs' })
