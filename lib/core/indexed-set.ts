export interface Indexed {
  /** The member's position in its set, or -1. */
  index: number
}

/**
 * An unordered set for short-lived members. A `Set` links each hash table that it outgrows to the next one. Minor
 * garbage collections then treat past members as alive, and move their whole requests to the old heap.
 */
export class IndexedSet<Member extends Indexed> {
  readonly #members: Member[] = []

  get members (): readonly Member[] {
    return this.#members
  }

  has (member: Member): boolean {
    return member.index !== -1
  }

  add (member: Member): void {
    member.index = this.#members.push(member) - 1
  }

  delete (member: Member): void {
    if (member.index === -1) return
    const last = this.#members.pop()!
    if (last !== member) this.#members[last.index = member.index] = last
    member.index = -1
  }
}
