import fc from 'fast-check'
import t from 'tap'
import { Roster } from '../../lib/core/roster.js'
import { holds } from './property.js'

holds(t, 'a roster has the members that a Set would, whatever is deleted, and however often', fc.property(
  fc.array(fc.tuple(fc.boolean(), fc.nat(7)), { size: 'medium' }),
  changes => {
    const pool = Array.from({ length: 8 }, () => ({ place: -1 }))
    const roster = new Roster()
    const model = new Set()
    return changes.every(([adds, index]) => {
      const member = pool[index]
      if (adds && !model.has(member)) {
        roster.add(member)
        model.add(member)
      } else {
        roster.delete(member)
        model.delete(member)
      }
      return roster.members.length === model.size && pool.every(one => model.has(one) ? roster.members[one.place] === one : one.place === -1)
    })
  }
))
