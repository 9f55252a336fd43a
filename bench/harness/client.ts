// Requests sent one by one from this process, for preparing a turn and for the measurements that need no load.
import { randomUUID } from 'node:crypto'
import { request } from 'undici'
import type { Server } from './server.js'

export interface Workload {
  readonly method: 'POST' | 'PUT'
  readonly path: string
  readonly contentType: string
  readonly body: string | Buffer
}

export const payment: Workload = { method: 'POST', path: '/payments', contentType: 'application/json', body: '{"amount":49.90,"recipient":"ACME"}' }

/** Returns the answer's body. Anything but 201 fails the run. */
export async function send (server: Server, { method, path, contentType, body }: Workload, key: string): Promise<string> {
  const answer = await request(server.origin + path, { method, body, headers: { 'content-type': contentType, 'idempotency-key': key } })
  const text = await answer.body.text()
  if (answer.statusCode !== 201) throw new Error(`${server.contender.name} answered ${answer.statusCode} ${text.slice(0, 400)}`)
  return text
}

export async function repeat<T> (times: number, concurrency: number, task: (index: number) => Promise<T>): Promise<T[]> {
  const results: T[] = []
  let started = 0
  await Promise.all(Array.from({ length: concurrency }, async () => {
    while (started < times) results.push(await task(started++))
  }))
  return results
}

/** Makes first requests, and returns their keys. */
export function useKeys (server: Server, workload: Workload, count: number, concurrency: number): Promise<string[]> {
  return repeat(count, concurrency, async () => {
    const key = randomUUID()
    await send(server, workload, key)
    return key
  })
}

/** Fails the run unless a retry gets the first answer. */
export async function checkReplay (server: Server, workload: Workload): Promise<void> {
  const key = randomUUID()
  const first = await send(server, workload, key)
  if (await send(server, workload, key) !== first) throw new Error(`${server.contender.name} replayed another answer than the first`)
}
