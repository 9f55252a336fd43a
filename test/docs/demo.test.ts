import { execFile } from 'node:child_process'
import { join } from 'node:path'
import { promisify } from 'node:util'
import t from 'tap'

t.setTimeout(300_000)

t.test('npm run demo plays every scene', { timeout: 300_000 }, async t => {
  const { stdout } = await promisify(execFile)('npm', ['run', 'demo'], { cwd: join(__dirname, '../..') })
  const [, retry, mismatch, duplicates, kill, resume] = stdout.split(/^\d\. /m)

  t.match(retry, /1 x 201\n +(\{.*\})\n +1 x 201, Idempotent-Replayed: true\n +\1\n +Payments in the database: 1\n/)
  t.match(mismatch, /1 x 422\n.*idempotency_key_reused.*\n +Payments in the database: 1\n/)
  t.match(duplicates, /1 x 201\n.*Payments in the database: 2\n/s)
  t.match(kill, /Payments in the database: 32\n/)

  t.match(resume, /got no answer.*Charges: 1\. Shipments: 0\..*sending it nothing.*Charges: 1\. Shipments: 1\..*ask again/s)
  t.match(resume, /201, Idempotent-Replayed: true\n +\{"item":"kettle","charge":"charge-1","shipment":"shipment-1"\}/)
})
