// tap loads this before tsx. tsx puts the source into its source maps only when NODE_V8_COVERAGE is set, and without
// the source, tap reports every TypeScript file as fully covered.
const { join } = require('node:path')

if (process.env.TAP_DISABLE_COVERAGE !== '1') process.env.NODE_V8_COVERAGE ??= join(__dirname, '../../.tap/v8-coverage')
