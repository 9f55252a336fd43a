// Runs one compiled example, confined to the test's own servers whatever addresses it names.
import { Server, Socket } from 'node:net'
import { pathToFileURL } from 'node:url'

const ports = new Set([process.env.DATABASE_URL, process.env.REDIS_URL].map(url => Number(new URL(url).port)))

const { listen } = Server.prototype
Server.prototype.listen = function (...args) {
  this.prependOnceListener('listening', () => ports.add(this.address().port))
  return listen.call(this, { host: '127.0.0.1', port: 0 }, args.find(arg => typeof arg === 'function'))
}

const { connect } = Socket.prototype
Socket.prototype.connect = function (...args) {
  const [first, second] = args.flat()
  const { port, host } = typeof first === 'object' ? first : { port: first, host: second }
  if (ports.has(Number(port)) && ['127.0.0.1', 'localhost'].includes(host)) return connect.apply(this, args)
  console.error(`The example connects to ${host}:${port}. Take addresses from DATABASE_URL and REDIS_URL.`)
  process.exit(1)
}

const { exampleApp } = await import(pathToFileURL(process.argv[2]))
await exampleApp?.ready()
await exampleApp?.close()
// An example need not show how its clients are closed.
process.exit()
