// An unfinished record's journal is one JSON object a line. It only grows, so a write that is repeated
// or arrives late can undo nothing.
import { StoreError } from './errors.js'

export interface Journal {
  /** Each recorded step's line, by the step's name. */
  steps: Map<string, string>
  /** Owners that gave the key up knowing that their request had failed. */
  releasedBy: Set<string>
}

type Entry = { step: string, result?: unknown } | { releasedBy: string }

export function stepLine (step: string, result: unknown): string {
  return `${JSON.stringify({ step, result })}\n`
}

export function resultOf (line: string): unknown {
  return (JSON.parse(line) as { result?: unknown }).result
}

export function releaseLine (token: string): string {
  return `${JSON.stringify({ releasedBy: token })}\n`
}

export function parseJournal (text: string): Journal {
  const journal: Journal = { steps: new Map(), releasedBy: new Set() }
  for (const line of text.split('\n')) {
    if (line === '') continue
    const entry = parseEntry(line)
    if ('releasedBy' in entry) journal.releasedBy.add(entry.releasedBy)
    else if (!journal.steps.has(entry.step)) journal.steps.set(entry.step, line)
  }
  return journal
}

function parseEntry (line: string): Entry {
  try {
    return Object(JSON.parse(line)) as Entry
  } catch {
    throw new StoreError('a stored journal is damaged', false)
  }
}
