// A hook's timer and a handler's callback call the same `send` on the same reply, and nothing in the call
// tells them apart. So where both are possible, the handler gets a stand-in for the reply.
import type { FastifyReply } from 'fastify'

type Method = (...args: unknown[]) => unknown

export interface Actor {
  /** Makes the call, as one of the handler's own. */
  act: <Argument, Result>(call: (argument: Argument) => Result, argument: Argument) => Result
}

/** Methods, getters and setters still run on the reply itself, so decorators see the object that hooks saw. */
export function standInFor (reply: FastifyReply, actor: Actor): FastifyReply {
  return new Proxy(reply, new ReplyTraps(actor))
}

class ReplyTraps implements ProxyHandler<FastifyReply> {
  readonly #actor: Actor

  constructor (actor: Actor) {
    this.#actor = actor
  }

  get (reply: FastifyReply, name: string | symbol, standIn: FastifyReply): unknown {
    const member: unknown = reply[name as keyof FastifyReply]
    // `getDecorator` binds what it finds to its `this`, which has to stay the stand-in.
    if (typeof member !== 'function' || name === 'constructor' || name === 'getDecorator') return member
    return new Proxy(member as Method, new MethodTraps(this.#actor, reply, standIn))
  }

  set (reply: FastifyReply, name: string | symbol, value: unknown): boolean {
    return Reflect.set(reply, name, value)
  }
}

class MethodTraps implements ProxyHandler<Method> {
  readonly #actor: Actor
  readonly #reply: FastifyReply
  readonly #standIn: FastifyReply

  constructor (actor: Actor, reply: FastifyReply, standIn: FastifyReply) {
    this.#actor = actor
    this.#reply = reply
    this.#standIn = standIn
  }

  apply (method: Method, receiver: unknown, args: unknown[]): unknown {
    // A handler that wraps `send` leaves this function where a hook will call it.
    if (receiver !== this.#standIn) return Reflect.apply(method, receiver, args)
    const result = this.#actor.act(reply => Reflect.apply(method, reply, args), this.#reply)
    return result === this.#reply ? receiver : result
  }
}
