// Runs one compiled recipe. With CLOCK set, `Date` stands still at that time until the parent starts it.
import { pathToFileURL } from 'node:url'

const realNow = Date.now
let startedAt

if (process.env.CLOCK !== undefined) {
  const now = () => Date.parse(process.env.CLOCK) + (startedAt === undefined ? 0 : realNow() - startedAt)
  globalThis.Date = new Proxy(Date, {
    construct: (RealDate, args) => args.length === 0 ? new RealDate(now()) : new RealDate(...args)
  })
  Date.now = now
}

const orphaned = () => process.exit(1)
process.on('disconnect', orphaned)

const { app } = await import(pathToFileURL(process.argv[2]))

process.on('message', async message => {
  if (message === 'start the clock') startedAt = realNow()
  if (message !== 'close') return
  await app.close()
  process.off('disconnect', orphaned).disconnect()
})
process.send('loaded')
