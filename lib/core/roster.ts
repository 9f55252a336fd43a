export interface Listed {
  /** Its index in the roster, or -1. */
  place: number
}

/**
 * An unordered set for short-lived members. A `Set` links each table that it outgrows to the next, so
 * the garbage collector's quick passes see every past member as alive, and its whole request with it.
 */
export class Roster<Member extends Listed> {
  readonly #members: Member[] = []

  get members (): readonly Member[] {
    return this.#members
  }

  add (member: Member): void {
    member.place = this.#members.push(member) - 1
  }

  delete (member: Member): void {
    if (member.place === -1) return
    const last = this.#members.pop()!
    if (last !== member) this.#members[last.place = member.place] = last
    member.place = -1
  }
}
