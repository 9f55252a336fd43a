// Sends one request to the documented example, and goes on until its parent kills it.
import { pathToFileURL } from 'node:url'

const [example, key] = process.argv.slice(2)
process.on('disconnect', () => process.exit(1))

import(pathToFileURL(example).href).then(({ app }) =>
  app.inject({ method: 'POST', url: '/orders', headers: { 'idempotency-key': key }, payload: { item: key, cents: 500 } }))
