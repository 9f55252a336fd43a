// Runs one checkout as far as a checkpoint, tells its parent, and waits there to be killed.
import { checkout, checkoutApp } from './checkout-app.js'
import { storeAt } from './stores.js'

const [storeUrl, providerUrl, key, stopAt] = process.argv.slice(2)
process.on('disconnect', () => process.exit(1))

const options = { store: storeAt({ teardown () {} }, storeUrl), leaseMs: 200, timeoutMs: 20_000 }
checkout(checkoutApp(options, providerUrl, name => name === stopAt && new Promise(() => process.send(name))), key)
