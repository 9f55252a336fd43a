// The app that the limit tests overload, in a process of its own. It speaks HTTP/2, so that tens of
// thousands of open requests need only a few file descriptors.
import { randomBytes } from 'node:crypto'
import type { AddressInfo } from 'node:net'
import { Readable } from 'node:stream'
import Fastify from 'fastify'
import { Redis } from 'ioredis'
import pg from 'pg'
import { idempotencyPlugin, memoryStore, postgresStore, redisStore } from '../../lib/index.js'
import type { AppOptions } from './harness.js'

const CHUNK_BYTES = 64 * 1024
const MINUTES_MS = 240_000

const { url, capacity, transactional }: AppOptions = JSON.parse(process.argv[2])
const pool = url?.startsWith('postgres') ? new pg.Pool({ connectionString: url, max: 3 }) : undefined
const store = pool ? postgresStore(pool) : url ? redisStore(new Redis(url)) : memoryStore(capacity)

let runs = 0
let openGate: () => void
const gate = new Promise<void>(resolve => { openGate = resolve })

function * chunks (bytes: number) {
  for (let left = bytes; left > 0; left -= CHUNK_BYTES) yield Buffer.alloc(Math.min(left, CHUNK_BYTES), 'x')
}

const app = Fastify({ http2: true, http2SessionTimeout: MINUTES_MS })
// Long times, so that each refusal comes from a limit and none from a slow machine.
app.register(idempotencyPlugin, { store, timeoutMs: MINUTES_MS, leaseMs: MINUTES_MS, waitMs: MINUTES_MS, transactional })

app.post<{ Body: { slow?: boolean, textBytes?: number, streamBytes?: number } }>('/', async ({ body, idempotency }, reply) => {
  const run = ++runs
  if (transactional) await idempotency.tx.query('SELECT 1')
  if (body.slow) await gate
  reply.code(201)
  if (body.textBytes) return randomBytes(body.textBytes).toString('base64').slice(0, body.textBytes)
  return body.streamBytes ? Readable.from(chunks(body.streamBytes)) : { run }
})

process.on('disconnect', () => process.exit())
process.on('message', message => {
  if (message === 'open the gate') openGate()
  process.send({ runs, peakBytes: process.resourceUsage().maxRSS * 1024, borrowed: pool && pool.totalCount - pool.idleCount + pool.waitingCount })
})
app.listen({ host: '127.0.0.1', port: 0 }).then(() => process.send((app.server.address() as AddressInfo).port))
