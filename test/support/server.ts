export interface HaltOptions {
  /** Crash the server instead of shutting it down: it keeps only what it had written. */
  kill?: boolean
}

/** The life of a throwaway server. Its port and its files last until `stop`. */
export interface ServerControl {
  halt (options?: HaltOptions): Promise<void>
  resume (): Promise<void>
  /** Ends the server for good and deletes its files. */
  stop (): Promise<void>
}

export interface TestServer extends ServerControl {
  url: string
  port: number
  restart (options?: HaltOptions): Promise<void>
}

export function testServer (url: string, control: ServerControl): TestServer {
  return {
    ...control,
    url,
    port: Number(new URL(url).port),
    async restart (options) {
      await control.halt(options)
      await control.resume()
    }
  }
}
