// One copy of the code serves `import` and `require`. This file only gives `import` the right default.
import { idempotencyPlugin } from './index.js'

export type * from './index.js'
export {
  idempotencyChannel, IdempotencyError, idempotencyPlugin, memoryStore, parseEncryptionKeys, postgresMigrationSql,
  postgresStore, redisStore
} from './index.js'
export default idempotencyPlugin
