#!/usr/bin/env node
import { StoreError, UnreadableRecord } from '../core/errors.js'
import { parseCommand, USAGE } from './arguments.js'
import { runCommand } from './commands.js'
import { EXIT, isUsageError } from './exit.js'
import { printable } from './printable.js'

async function main (args: string[]): Promise<number> {
  try {
    const command = parseCommand(args)
    if (command !== null) return await runCommand(command)
    console.log(USAGE)
    return EXIT.done
  } catch (error) {
    // Only the message: a driver's error object may hold the URL, and a mistyped argument may be one.
    const message = StoreError.from(error).message.replace(/^fastify-idempotency-key: /, '').replace(/:\/\/.*@/g, '://***@')
    console.error(`fastify-idempotency-key: ${printable(message)}`)
    if (error instanceof UnreadableRecord && message.includes('encryptionKeys')) {
      console.error('Set IDEMPOTENCY_ENCRYPTION_KEYS to the app\'s encryptionKeys.')
    }
    return isUsageError(error) ? EXIT.usage : EXIT.failed
  }
}

// A connection to a server that has gone silent would otherwise keep the process alive.
main(process.argv.slice(2)).then(code => process.stdout.write('', () => process.exit(code)))
