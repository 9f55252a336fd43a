import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { postgresMigrationSql } from '../lib/index.js'
import { migrationSql } from '../plugins/database/migrations.js'

export const schemaPath = join(__dirname, '..', 'schema.sql')

export const schemaSql = `-- The migrations that the service runs at start-up. Safe to apply again, and to an older schema.
-- Apply:      psql "$DATABASE_URL" -v ON_ERROR_STOP=1 --single-transaction -f schema.sql
-- Regenerate: npx tsx deploy/schema.ts

-- Payments and refunds

${migrationSql}
-- Idempotency keys, for the Postgres store

${postgresMigrationSql({ indexUnfinished: true }).trim()}
`

if (require.main === module) writeFileSync(schemaPath, schemaSql)
