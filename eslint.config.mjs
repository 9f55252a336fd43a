import { createRequire } from 'node:module'

// The linter is large, so it has a package of its own, which `npm run lint` installs.
const neostandard = createRequire(new URL('test/lint/', import.meta.url))('neostandard')

export default neostandard({ ts: true, filesTs: ['**/*.mts', '**/*.cts'], ignores: neostandard.resolveIgnoresFromGitignore() })
