import { Keyring, parseEncryptionKeys } from '../core/encryption.js'
import { Engine } from '../core/engine.js'
import { UnreadableRecord } from '../core/errors.js'
import { KeyAdmin, type KeyReference, type OperatorResult } from '../core/key-admin.js'
import { policyOf } from '../core/policy.js'
import { postgresMigrationSql } from '../stores/postgres/migration.js'
import { type Command, wholeNumber } from './arguments.js'
import { connect } from './connect.js'
import { EXIT, UsageError } from './exit.js'
import { knownAnswerOf } from './known-answer.js'
import { printable } from './printable.js'

const DEFAULT_TIMEOUT_MS = 10_000

const NOTHING_BECAUSE = {
  missing: 'There is no such key. It may have expired, or need --name, or --scope with the exact text that the ' +
    'route\'s scope returns. "list --all" gives the --id of each unresolved key, which needs neither.',
  running: 'Nothing was changed: the key has a live owner.',
  completed: 'Nothing was changed: the key already has its answer.'
}

/** Resolves to the exit code. */
export async function runCommand (command: Command): Promise<number> {
  const { flags } = command
  if (flags.print === true) {
    process.stdout.write(postgresMigrationSql({ table: flags.table, schema: flags.schema }))
    return EXIT.done
  }

  const act = actionOf(command)
  const ttlMs = wholeNumber(flags, 'ttl-ms')
  const policy = policyOf({ ttlMs, unresolvedTtlMs: command.name === 'release' ? ttlMs : undefined })
  const timeoutMs = wholeNumber(flags, 'timeout-ms') ?? DEFAULT_TIMEOUT_MS
  const keyring = keyringOf(process.env)
  const { store, end } = await connect(command, timeoutMs)
  // A fault that matters fails the call that it hits.
  await store.open?.({ timeoutMs, onError: () => {} })
  const code = await act(new KeyAdmin(store, new Engine(store, timeoutMs, keyring), policy))
  await store.close?.()
  await end()
  return code
}

/** The keys have no flag, because other users of a machine can see a program's arguments. */
function keyringOf ({ IDEMPOTENCY_ENCRYPTION_KEYS: list = '' }: NodeJS.ProcessEnv): Keyring | undefined {
  try {
    return list.trim() === '' ? undefined : new Keyring(parseEncryptionKeys(list))
  } catch (error) {
    throw new UsageError(`${(error as Error).message}. Correct IDEMPOTENCY_ENCRYPTION_KEYS`)
  }
}

/** Checks the arguments before anything connects. */
function actionOf (command: Command): (keys: KeyAdmin) => Promise<number> {
  switch (command.name) {
    // Opening the store has done the work.
    case 'migrate': return async () => {
      console.log('The table is up to date.')
      return EXIT.done
    }
    case 'list': return async keys => {
      for await (const report of command.flags.all === true ? keys.listUnresolved() : keys.listAbandoned()) print(report)
      return EXIT.done
    }
    case 'inspect': {
      const reference = referenceOf(command)
      return async keys => {
        const report = await keys.inspect(reference)
        print(report)
        if (report?.state === 'unreadable') throw new UnreadableRecord(report.cause!)
        return report === null ? nothing('missing') : EXIT.done
      }
    }
    case 'release': {
      const reference = referenceOf(command)
      return async keys => conclude(await keys.release(reference))
    }
    case 'settle': {
      const reference = referenceOf(command)
      const answer = knownAnswerOf(command.flags)
      return async keys => conclude(await keys.settle(reference, answer))
    }
  }
}

function referenceOf ({ name: command, key, flags: { id, scope, name } }: Command): KeyReference {
  if (key !== undefined && id === undefined) return { key, scope, name }
  if (id !== undefined && key === undefined && scope === undefined && name === undefined) return { id }
  throw new UsageError(`${command} takes either a key, with --scope and --name if it has them, or --id`)
}

function conclude (result: OperatorResult): number {
  print(result)
  return result.changed ? EXIT.done : nothing(result.state)
}

function nothing (state: keyof typeof NOTHING_BECAUSE): number {
  console.error(NOTHING_BECAUSE[state])
  return EXIT.nothing
}

function print (value: unknown): void {
  console.log(printable(JSON.stringify(value)))
}
