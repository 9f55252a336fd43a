// An unfinished record's journal is one JSON object a line. It only grows, so a write that is repeated
// or arrives late cannot remove a step or the saved request. Its meaning must not depend on the order of its lines,
// because a late write changes that order, and so does the Postgres store, which keeps the lines in two tables.
import { CIPHERTEXT_PREFIX, UnreadableRecord } from './errors.js'

export interface Journal {
  /** Each recorded step's line, by the step's name. */
  steps: Map<string, string>
  /** Owners that gave the key up knowing that their request had failed. */
  releasedBy: Set<string>
  /** On a route with `resume`, the encoded request. */
  request?: string
  /** Owners that forbade resuming, by a refusal or a release. */
  stoppedBy: Set<string>
  /** An attempt has allowed resuming, and it knew of every owner in `stoppedBy`, so none of them came later. */
  isResumable: boolean
  /** Owners that called `resume`. */
  resumedBy: Set<string>
}

type Entry =
  | { step: string, result?: unknown }
  | { releasedBy: string }
  | { request: string }
  | { resumableAfterStops: number }
  | { stoppedBy: string }
  | { resumedBy: string }

function lineOf (entry: Entry): string {
  return `${JSON.stringify(entry)}\n`
}

export function stepLine (step: string, result: unknown): string {
  return lineOf({ step, result })
}

export function resultOf (line: string): unknown {
  return (JSON.parse(line) as { result?: unknown }).result
}

export function releaseLine (token: string): string {
  return lineOf({ releasedBy: token })
}

export function requestLine (request: string): string {
  return lineOf({ request })
}

/** Allows resuming for as long as `stoppedBy` has only this many owners. */
export function resumableLine (resumableAfterStops: number): string {
  return lineOf({ resumableAfterStops })
}

export function stopLine (token: string): string {
  return lineOf({ stoppedBy: token })
}

export function resumeLine (token: string): string {
  return lineOf({ resumedBy: token })
}

const LABEL = /^\{"(?:step":"[^"\\]*(?:\\.[^"\\]*)*|request)"/

/**
 * The start of a line that holds the app's data: `{"step":"<name>"` or `{"request"`. Under encryption this much stays
 * readable, because the Postgres store finds a step by it. Other lines hold only tokens and flags, and have no label.
 */
export function labelOf (line: string): string | undefined {
  return LABEL.exec(line)?.[0]
}

/** An encrypted line is a label, a space and a ciphertext. A plain one may quote such text, but ends with a brace. */
export function isEncryptedLine (line: string): boolean {
  return !line.endsWith('}') && line.includes(` ${CIPHERTEXT_PREFIX}`)
}

export function parseJournal (text: string): Journal {
  const journal: Journal = {
    steps: new Map(), releasedBy: new Set(), stoppedBy: new Set(), isResumable: false, resumedBy: new Set()
  }
  let knownStops = -1
  for (const line of text.split('\n')) {
    if (line === '') continue
    const entry = parseEntry(line)
    if ('releasedBy' in entry) {
      journal.releasedBy.add(entry.releasedBy)
      journal.stoppedBy.add(entry.releasedBy)
    } else if ('stoppedBy' in entry) {
      journal.stoppedBy.add(entry.stoppedBy)
    } else if ('request' in entry) {
      journal.request ??= entry.request
    } else if ('resumableAfterStops' in entry) {
      knownStops = Math.max(knownStops, entry.resumableAfterStops)
    } else if ('resumedBy' in entry) {
      journal.resumedBy.add(entry.resumedBy)
    } else if (!journal.steps.has(entry.step)) {
      journal.steps.set(entry.step, line)
    }
  }
  journal.isResumable = journal.request !== undefined && knownStops === journal.stoppedBy.size
  return journal
}

function parseEntry (line: string): Entry {
  try {
    return Object(JSON.parse(line)) as Entry
  } catch {
    throw isEncryptedLine(line) ? UnreadableRecord.withoutKeys() : new UnreadableRecord('a stored journal is damaged')
  }
}
