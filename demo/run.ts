import { mkdtemp, rm } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { spawnService } from './service-process.js'

interface Answer {
  status: string
  body: string
}

async function pay (url: string, key: string, amount: number): Promise<Answer> {
  const response = await fetch(`${url}/payments`, {
    method: 'POST',
    headers: { 'content-type': 'application/json', 'idempotency-key': key },
    body: JSON.stringify({ amount, recipient: 'ACME' })
  })
  const marker = response.headers.has('idempotent-replayed') ? ', Idempotent-Replayed: true' : ''
  return { status: `${response.status}${marker}`, body: await response.text() }
}

async function payUntilAnswered (url: string, key: string, amount: number): Promise<Answer> {
  for (let tries = 1; ; tries++) {
    const answer = await pay(url, key, amount)
    if (!['409', '503'].includes(answer.status) || tries === 10) return answer
    await sleep(1000)
  }
}

/** Prints each distinct answer once, with how often it came. */
function show (answers: Answer[]): void {
  const lines = answers.map(({ status, body }) => `${status}\n      ${body}`)
  for (const line of new Set(lines)) console.log(`  ${lines.filter(other => other === line).length} x ${line}`)
}

async function expectPayments (url: string, expected: number): Promise<void> {
  const { data } = await (await fetch(`${url}/payments?limit=100`)).json() as { data: unknown[] }
  console.log(`  Payments in the database: ${data.length}`)
  if (data.length !== expected) throw new Error(`Expected ${expected} payments`)
}

async function main (): Promise<void> {
  const env = { DATA_DIR: await mkdtemp(join(tmpdir(), 'payments-demo-')), IDEMPOTENCY_LEASE_MS: '2000' }
  console.log('Starting the service on a throwaway embedded database...')
  let service = spawnService(env)
  try {
    let url = await service.listening

    console.log('\n1. A payment of 49.90 with the key "order-1", then the same request again')
    show([await pay(url, 'order-1', 49.9), await pay(url, 'order-1', 49.9)])
    await expectPayments(url, 1)

    console.log('\n2. The same key with another amount')
    show([await pay(url, 'order-1', 499)])
    await expectPayments(url, 1)

    console.log('\n3. Twenty copies of a new payment, all at once')
    show(await Promise.all(Array.from({ length: 20 }, () => pay(url, 'order-2', 20))))
    await expectPayments(url, 2)

    console.log('\n4. Thirty different payments, and SIGKILL as soon as one is answered')
    const keys = Array.from({ length: 30 }, (_, index) => `batch-${index + 1}`)
    const attempts = keys.map(key => pay(url, key, 5))
    await Promise.any(attempts)
    const [, ...outcomes] = await Promise.allSettled([service.stop('SIGKILL'), ...attempts])
    const lost = outcomes.filter(outcome => outcome.status === 'rejected').length
    console.log(`  ${keys.length - lost} answered, ${lost} left without an answer. Restarting, and sending all thirty again...`)

    service = spawnService(env)
    url = await service.listening
    const retries = await Promise.all(keys.map(key => payUntilAnswered(url, key, 5)))
    for (const status of new Set(retries.map(answer => answer.status))) {
      const alike = retries.filter(answer => answer.status === status)
      console.log(`  ${alike.length} x ${status}, such as\n      ${alike[0]?.body}`)
    }
    await expectPayments(url, 32)
    console.log('\nThirty-two keys, thirty-two payments.')
  } finally {
    await service.stop('SIGTERM')
    await rm(env.DATA_DIR, { recursive: true })
  }
}

main().catch((error: unknown) => {
  console.error(error)
  process.exitCode = 1
})
