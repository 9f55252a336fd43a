import { fork } from 'node:child_process'
import { once } from 'node:events'
import { connect } from 'node:http2'
import { join } from 'node:path'
import type { MemoryStoreOptions } from '../../lib/index.js'
import { postgresDatabase, redisDatabase } from '../support/servers.js'

export const MIB = 1024 * 1024
export const DATABASES = { postgres: postgresDatabase, redis: redisDatabase }

const CONNECTIONS = 50
const BODY_KEPT = 1000

export interface AppOptions {
  /** Of Postgres or Redis. With none, the store is memory. */
  url?: string
  capacity?: MemoryStoreOptions
  transactional?: boolean
}

export interface Answer {
  key: string
  status: number
  replayed: boolean
  retryAfter?: string
  bytes: number
  /** The body's beginning. */
  text: string
}

/** Starts capped-app.ts with a heap of `heapMib`. If it runs out, it dies, and every open request rejects. */
export async function startCapped (t, heapMib: number, options: AppOptions = {}) {
  const child = fork(join(__dirname, 'capped-app.ts'), [JSON.stringify(options)], {
    execArgv: ['--import', 'tsx', `--max-old-space-size=${heapMib}`], stdio: ['ignore', 'ignore', 'inherit', 'ipc']
  })
  const exited = once(child, 'exit')
  const nextMessage = async () => {
    const [message] = await Promise.race([once(child, 'message'), exited.then(() => { throw new Error('The app has died.') })])
    return message
  }
  const port = await nextMessage()
  const sessions = Array.from({ length: CONNECTIONS }, () => connect(`http://127.0.0.1:${port}`, { peerMaxConcurrentStreams: 100_000 }).on('error', () => {}))
  t.teardown(async () => {
    for (const session of sessions) session.destroy()
    child.kill('SIGKILL')
    await exited
  })
  let sent = 0

  function post (key: string, body: object | string = {}): Promise<Answer> {
    return new Promise((resolve, reject) => {
      const answer: Answer = { key, status: 0, replayed: false, bytes: 0, text: '' }
      sessions[sent++ % CONNECTIONS].request({ ':method': 'POST', ':path': '/', 'content-type': 'application/json', 'idempotency-key': key })
        .on('response', headers => Object.assign(answer, { status: headers[':status'], replayed: 'idempotent-replayed' in headers, retryAfter: headers['retry-after'] }))
        .on('data', (chunk: Buffer) => {
          if (answer.bytes < BODY_KEPT) answer.text += chunk.subarray(0, BODY_KEPT - answer.bytes)
          answer.bytes += chunk.length
        })
        .on('error', reject)
        .on('close', () => answer.status === 0 ? reject(new Error('No answer came.')) : resolve(answer))
        .end(typeof body === 'string' ? body : JSON.stringify(body))
    })
  }

  function ask (message: string): Promise<{ runs: number, peakBytes: number, borrowed?: number }> {
    child.send(message)
    return nextMessage()
  }

  return {
    post,
    stats: () => ask('stats'),
    openGate: () => ask('open the gate'),

    /** Sends one request for each key at once. `answered` fills as answers come. */
    flood (keys: string[], body?: object) {
      const answered: Answer[] = []
      return { answered, all: Promise.all(keys.map(async key => { answered.push(await post(key, body)) })) }
    }
  }
}

/** How many answers there are of each kind, as `201`, `201 replayed` or `409 idempotency_key_in_progress`. */
export function kindsOf (answers: Answer[]): Record<string, number> {
  const counts: Record<string, number> = {}
  for (const { status, replayed, text } of answers) {
    const kind = status >= 400 ? `${status} ${JSON.parse(text).error}` : replayed ? `${status} replayed` : `${status}`
    counts[kind] = (counts[kind] ?? 0) + 1
  }
  return counts
}

export const keysNamed = (prefix: string, count: number) => Array.from({ length: count }, (_, index) => `${prefix}-${index}`)
