import fastifyPostgres from '@fastify/postgres'
import t from 'tap'
import { postgresStore } from '../../lib/index.js'
import { pgPool } from '../support/clients.js'
import { assertContract } from '../support/open-store.js'
import { payingApp } from '../support/paying-app.js'
import { postgresDatabase, startPostgres } from '../support/servers.js'
import { assertServes, assertServesTransactions } from './replay.js'
import { enginesFolder, startPgBouncer } from './topologies.js'

const engines = {
  async 'the newest PostgreSQL' (t) {
    const server = await startPostgres({ binaries: enginesFolder() })
    t.teardown(server.stop)
    const { server_version: version } = (await pgPool(t, server.url).query('SHOW server_version')).rows[0]
    t.ok(parseInt(version) >= 18, `version ${version}`)
    return server
  },
  'PgBouncer in transaction mode': async t => startPgBouncer(t, (await postgresDatabase(t)).url)
}

for (const [name, start] of Object.entries(engines)) {
  t.test(`${name} keeps the contract`, async t => assertContract(t, postgresStore(pgPool(t, (await start(t)).url))))

  t.test(`${name} serves requests`, async t => {
    const { url } = await start(t)
    await assertServes(t, await payingApp(t, { connect: app => app.register(fastifyPostgres, { connectionString: url }) }))
  })

  for (const pipeline of [false, true]) {
    t.test(`${name} serves transactional routes${pipeline ? ', pipelined' : ''}`, async t => {
      await assertServesTransactions(t, (await start(t)).url, { pipeline })
    })
  }
}
