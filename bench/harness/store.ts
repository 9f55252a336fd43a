/** A throwaway server, as the benchmark sees it from outside. */
export interface Store {
  readonly url: string
  /** Its version and durability settings. */
  readonly description: string
  cpuMicros (): Promise<number>
  countRecords (): Promise<number>
  empty (): Promise<void>
  stop (): Promise<void>
}
