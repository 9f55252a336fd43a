import { mkdtemp, rm } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { type Partners, startPartners } from './partners.js'
import { spawnService } from './service-process.js'

interface Answer {
  status: string
  body: string
}

async function post (url: string, key: string, body: object): Promise<Answer> {
  const response = await fetch(url, {
    method: 'POST',
    headers: { 'content-type': 'application/json', 'idempotency-key': key },
    body: JSON.stringify(body)
  })
  const marker = response.headers.has('idempotent-replayed') ? ', Idempotent-Replayed: true' : ''
  return { status: `${response.status}${marker}`, body: await response.text() }
}

function pay (url: string, key: string, amount: number): Promise<Answer> {
  return post(`${url}/payments`, key, { amount, recipient: 'ACME' })
}

async function untilAnswered (send: () => Promise<Answer>): Promise<Answer> {
  for (let tries = 1; ; tries++) {
    const answer = await send()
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

function expectCalls ({ calls }: Partners, charges: number, shipments: number): void {
  console.log(`  Charges: ${calls.charges}. Shipments: ${calls.shipments}.`)
  if (calls.charges !== charges || calls.shipments !== shipments) {
    throw new Error(`Expected ${charges} charges and ${shipments} shipments`)
  }
}

async function showPayments (dataDir: string): Promise<void> {
  const env = { DATA_DIR: dataDir, IDEMPOTENCY_LEASE_MS: '2000' }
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
    const retries = await Promise.all(keys.map(key => untilAnswered(() => pay(url, key, 5))))
    for (const status of new Set(retries.map(answer => answer.status))) {
      const alike = retries.filter(answer => answer.status === status)
      console.log(`  ${alike.length} x ${status}, such as\n      ${alike[0]?.body}`)
    }
    await expectPayments(url, 32)
    console.log('  Thirty-two keys, thirty-two payments.')
  } finally {
    await service.stop('SIGTERM')
  }
}

async function showResume (dataDir: string): Promise<void> {
  console.log('\n5. An order in two steps (demo/shop.ts), SIGKILL between them, and a client that does not retry')
  const order = (url: string): Promise<Answer> => post(`${url}/orders`, 'kettle-1', { item: 'kettle', amount: 35 })
  const partners = await startPartners()
  const env = { DATA_DIR: dataDir, PARTNERS_URL: partners.url }
  let shop = spawnService({ ...env, CRASH_AFTER_CHARGE: 'yes' }, 'demo/shop.ts')
  try {
    await order(await shop.listening).then(answer => show([answer]), () => console.log('  The client got no answer.'))
    await shop.stop('SIGKILL')
    expectCalls(partners, 1, 0)

    console.log('  Restarting the server, and sending it nothing...')
    shop = spawnService(env, 'demo/shop.ts')
    const url = await shop.listening
    await partners.shipped()
    expectCalls(partners, 1, 1)

    console.log('  The server finished the order by itself. If the client ever does ask again, it gets the answer:')
    show([await untilAnswered(() => order(url))])
    expectCalls(partners, 1, 1)
  } finally {
    await shop.stop('SIGTERM')
    await partners.close()
  }
}

async function main (): Promise<void> {
  const dataDir = await mkdtemp(join(tmpdir(), 'payments-demo-'))
  try {
    await showPayments(dataDir)
    await showResume(dataDir)
  } finally {
    await rm(dataDir, { recursive: true })
  }
}

main().catch((error: unknown) => {
  console.error(error)
  process.exitCode = 1
})
