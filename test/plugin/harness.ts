import { randomUUID } from 'node:crypto'
import { type IncomingHttpHeaders, request } from 'node:http'
import type { AddressInfo } from 'node:net'
import { buffer } from 'node:stream/consumers'
import { setImmediate as nextTurn } from 'node:timers/promises'
import Fastify, { type FastifyInstance } from 'fastify'
import { idempotencyPlugin, type IdempotencyStore, memoryStore } from '../../lib/index.js'
import { until } from '../support/until.js'

export interface Received {
  status: number
  headers: IncomingHttpHeaders
  bytes: Buffer
  text: string
  json: any
  replayed: boolean
}

export interface Sending {
  method?: string
  path?: string
  /** Null sends none. */
  key?: string | string[] | null
  headers?: Record<string, string | string[]>
  /** Text and bytes go as they are, null as no body, and anything else as JSON. */
  body?: unknown
  signal?: AbortSignal
}

export function received (status: number, headers: IncomingHttpHeaders, bytes: Buffer): Received {
  const text = bytes.toString()
  return { status, headers, bytes, text, get json () { return JSON.parse(text) }, replayed: headers['idempotent-replayed'] === 'true' }
}

/** Serves an app until the test ends. `send` repeats one request, with one key, except for what it is given. */
export async function listen (t, app: FastifyInstance<any>) {
  t.teardown(() => app.close())
  await app.listen({ host: '127.0.0.1', port: 0 })
  const { port } = app.server.address() as AddressInfo
  const defaultKey = randomUUID()

  function send ({ method = 'POST', path = '/', key = defaultKey, headers, body = { amount: 10 }, signal }: Sending = {}) {
    return new Promise<Received>((resolve, reject) => {
      const content = body === null ? undefined : typeof body === 'string' || Buffer.isBuffer(body) ? body : JSON.stringify(body)
      const allHeaders = {
        ...(content !== undefined && { 'content-type': 'application/json', 'content-length': Buffer.byteLength(content) }),
        ...(key !== null && { 'idempotency-key': key }),
        ...headers
      }
      request({ host: '127.0.0.1', port, method, path, headers: allHeaders, signal, agent: false }, response => {
        buffer(response).then(bytes => resolve(received(response.statusCode!, response.headers, bytes)), reject)
      }).on('error', reject).setTimeout(20_000, () => reject(new Error('The request hung.'))).end(content)
    })
  }

  /** Retries for as long as the answer is 409. */
  function sendUntilSettled (sending?: Sending) {
    return until(async () => {
      const answer = await send(sending)
      return answer.status !== 409 && answer
    })
  }

  /** Sends, and hangs up once `moment` has come. Resolves when the server has noticed. */
  async function hangUp (moment: Promise<unknown>, sending?: Sending) {
    const client = new AbortController()
    const closed = new Promise(resolve => app.server.once('connection', socket => socket.once('close', resolve)))
    send({ ...sending, signal: client.signal }).catch(() => {})
    await moment
    client.abort()
    await closed
  }

  return { app, port, key: defaultKey, send, sendUntilSettled, hangUp }
}

export interface Setup {
  server?: object
  plugin?: object
  route?: object
  /** Run before and after the plugin is registered. */
  before?: (app: any) => unknown
  after?: (app: any) => unknown
  /** `run` counts from 1. */
  handler?: (request: any, reply: any, run: number) => unknown
}

/** An app with one route, `POST /`, whose runs are counted. */
export async function serve (t, { server, plugin, route, before, after, handler = pay }: Setup = {}) {
  const app = Fastify({ forceCloseConnections: true, ...server })
  let runs = 0
  await before?.(app)
  await app.register(idempotencyPlugin, { store: slowStore(), ...plugin })
  await after?.(app)
  app.route({ method: 'POST', url: '/', ...route, handler: (request, reply) => handler(request, reply, ++runs) })
  return { ...await listen(t, app), runs: () => runs }
}

export async function pay (_request, reply, run: number) {
  reply.code(201).header('location', `/payments/${run}`)
  return { run }
}

type Interceptors = Partial<Record<keyof IdempotencyStore, () => unknown>>

/** The memory store, with calls that yield to the event loop as a network does, and first await their interceptor. */
export function slowStore (interceptors: Interceptors = {}): IdempotencyStore {
  const store = memoryStore()
  const methods = ['claim', 'read', 'takeOver', 'renew', 'append', 'complete', 'release', 'listLapsed']
  return Object.fromEntries(methods.map(name => [name, async argument => {
    await interceptors[name]?.()
    await nextTurn()
    const result = await store[name](argument)
    await nextTurn()
    return result
  }])) as unknown as IdempotencyStore
}

/** Holds whatever calls `pass` until the test calls `open`. */
export function gate () {
  let open!: () => void
  let reach!: () => void
  const opened = new Promise<void>(resolve => { open = resolve })
  const reached = new Promise<void>(resolve => { reach = resolve })
  return {
    open,
    reached,
    pass () {
      reach()
      return opened
    }
  }
}

/** An error as the http-errors package makes it. */
export function httpError (statusCode: number, message = 'refused') {
  return Object.assign(new Error(message), { statusCode, expose: statusCode < 500 })
}

export function assertProblem (t, answer: Received, status: number, error: string, name = `${status} ${error}`) {
  t.match({ status: answer.status, type: answer.headers['content-type'], text: answer.text, replayed: answer.replayed }, {
    status,
    type: /^application\/problem\+json/,
    text: new RegExp(`^{"type":"urn:.+","title":".+","status":${status},"detail":"(.+)","error":"${error}","error_description":"\\1"}$`),
    replayed: false
  }, name)
}

/** Same status, bytes and headers, but for the marker and those that describe the connection. */
export function assertReplay (t, retry: Received, first: Received, name = 'the retry gets the first answer') {
  const essence = ({ status, bytes, headers }: Received) => {
    const { date, 'idempotent-replayed': marker, 'set-cookie': cookies, ...rest } = headers
    return { status, bytes: bytes.toString('latin1'), headers: rest }
  }
  t.strictSame({ ...essence(retry), marked: [first.replayed, retry.replayed] }, { ...essence(first), marked: [false, true] }, name)
}
