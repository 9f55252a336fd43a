const MAX_ENTRIES = 4096
const MAX_KEY_LENGTH = 128

/** Caches a function's results for short texts. A full cache is emptied, which bounds its memory. */
export function memoize<Value> (compute: (text: string) => Value): (text: string) => Value {
  const known = new Map<string, Value>()
  return text => {
    if (text.length > MAX_KEY_LENGTH) return compute(text)
    let value = known.get(text)
    if (value === undefined) {
      if (known.size === MAX_ENTRIES) known.clear()
      known.set(text, value = compute(text))
    }
    return value
  }
}
