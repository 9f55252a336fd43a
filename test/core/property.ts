import fc from 'fast-check'

/** Asserts a property over a fixed sequence of cases. */
export function holds<Values> (t, name: string, property: fc.IProperty<Values>) {
  t.doesNotThrow(() => fc.assert(property, { seed: 8785, numRuns: 500 }), name)
}
