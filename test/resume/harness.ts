import { subscribe, unsubscribe } from 'node:diagnostics_channel'
import Fastify from 'fastify'
import { idempotencyChannel, idempotencyPlugin } from '../../lib/index.js'
import { listen } from '../plugin/harness.js'
import { until } from '../support/until.js'

export const LEASE_MS = 200

/** Charges in a step, and then fails. */
export async function chargeAndFail (request) {
  await request.idempotency.step('charge', () => 'first charge')
  throw new Error('the order could not be written')
}

export async function finishOrder (_request, { step }) {
  return { statusCode: 201, body: { charge: await step('charge', () => 'second charge') } }
}

/** An app with one resumable route. `resumes` has the request of each call to `resume`. */
export async function serveResumable (t, store, setup: any = {}) {
  const { url = '/', handler = chargeAndFail, resume = finishOrder, idempotency, server, plugin, route, prepare } = setup
  const resumes = []
  const app = Fastify({ forceCloseConnections: true, bodyLimit: 8 << 20, ...server })
  await app.register(idempotencyPlugin, { store, leaseMs: LEASE_MS, timeoutMs: 20_000, ...plugin })
  await prepare?.(app)
  const counted = (request, context) => {
    resumes.push(structuredClone(request))
    return resume(request, context)
  }
  app.post(url, { ...route, config: { idempotency: { resume: counted, ...idempotency } } }, handler)
  const served = await listen(t, app)
  const state = async (reference: any = { key: served.key }) => (await app.idempotency.inspect(reference))?.state
  return { ...served, resumes, state, completed: (reference?) => until(async () => await state(reference) === 'completed') }
}

/** The resume events that are published during the test. */
export function resumeEvents (t) {
  const events = []
  const listener = (event: any) => event.outcome.startsWith('resume_') && events.push(event)
  subscribe(idempotencyChannel, listener)
  t.teardown(() => unsubscribe(idempotencyChannel, listener))
  const outcomes = () => events.map(({ outcome }) => outcome.slice('resume_'.length))
  return { events, outcomes, givenUp: () => until(() => outcomes().includes('given_up')) }
}

/** Hides the store's resume queue until the returned function is called. */
export function pauseResuming (store) {
  store.takeResumes = async () => []
  return () => { delete store.takeResumes }
}
