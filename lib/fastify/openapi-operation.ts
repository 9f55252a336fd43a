import { MAX_KEY_LENGTH } from '../core/key.js'
import { isFinal } from '../core/outcome.js'
import type { RouteSettings } from './options.js'
import { PROBLEM_KINDS, type ProblemCode } from './problems.js'

/** The parts of an OpenAPI 3 or Swagger 2 document that the plugin reads. */
export interface ApiDocument {
  swagger?: string
  basePath?: string
  produces?: string[]
  servers?: Array<{ url: string, variables?: Record<string, { default: string }> }>
  paths?: Record<string, Record<string, unknown>>
}

export interface ApiOperation {
  operationId?: string
  produces?: string[]
  parameters?: Parameter[]
  responses?: Record<string, ApiResponse>
}

interface Parameter {
  $ref?: string
  name?: string
  in?: string
  required?: boolean
}

interface ApiResponse {
  $ref?: string
  description?: string
  headers?: Record<string, object>
  content?: Record<string, { schema?: object }>
  schema?: object
}

const PROBLEM_TYPE = 'application/problem+json'
const KEY_DESCRIPTION = `A unique value of up to ${MAX_KEY_LENGTH} characters, such as a UUID. ` +
  'Send the same one when you retry: the request takes effect once, and you get its first answer.'

const REPLAY_DESCRIPTION = '`true` on the stored answer to an earlier request with this key.'
const RETRY_AFTER_DESCRIPTION = 'Seconds to wait before a retry with the same key.'

/** Copies an operation, and adds the key's header, the replay marker and the refusals to what the route declares. */
export function describeOperation (operation: ApiOperation, settings: RouteSettings, document: ApiDocument): ApiOperation {
  const own = operation.responses ?? {}
  const responses: Record<string, ApiResponse> = {}
  for (const [status, response] of Object.entries(own)) {
    const mayBeReplayed = status === 'default' || (settings.shouldStore ?? isFinal)(Number(status.replace('XX', '00')))
    const marker = field(document, REPLAY_DESCRIPTION, { type: 'string', enum: ['true'] })
    responses[status] = mayBeReplayed ? withHeader(response, settings.replayHeader, marker) : response
  }

  const codes = codesOf(settings)
  for (const status of new Set(codes.map(code => PROBLEM_KINDS[code].status))) {
    // An entry for an exact status overrides a range or the default, so it begins as a copy of the one that applied.
    const covering = responses[status] ?? responses[`${Math.floor(status / 100)}XX`] ?? responses.default
    const codesWithStatus = codes.filter(code => PROBLEM_KINDS[code].status === status)
    const response = withRefusals(resolve(covering ?? {}, document), codesWithStatus, settings, document)
    responses[status] = status === 409 || status === 503
      ? withHeader(response, 'Retry-After', field(document, RETRY_AFTER_DESCRIPTION, { type: 'integer' }))
      : response
  }

  const described = { ...operation, responses }
  if (settings.key === undefined) described.parameters = withKeyParameter(operation.parameters ?? [], settings, document)
  if (document.swagger !== undefined) {
    const declared = operation.produces ?? document.produces ?? ['application/json']
    described.produces = [...new Set([...declared, ...mediaTypesOf(settings)])]
  }
  return described
}

function codesOf ({ onAbandoned, transactional, resume }: RouteSettings): ProblemCode[] {
  const isPossible: Partial<Record<ProblemCode, boolean>> = {
    idempotency_outcome_unknown: onAbandoned === 'refuse',
    idempotency_commit_failed: transactional,
    idempotency_request_too_large: resume !== undefined
  }
  return (Object.keys(PROBLEM_KINDS) as ProblemCode[]).filter(code => isPossible[code] ?? true)
}

// What `errorResponse` returns may or may not still be a problem.
function mediaTypesOf ({ errorResponse }: RouteSettings): string[] {
  return errorResponse === undefined ? [PROBLEM_TYPE] : ['application/json', PROBLEM_TYPE]
}

function withKeyParameter (parameters: Parameter[], settings: RouteSettings, document: ApiDocument): Parameter[] {
  const { required, header, lowerCaseHeader } = settings
  const isKey = (parameter: Parameter): boolean => {
    const { name, in: place } = resolve(parameter, document)
    return place === 'header' && name?.toLowerCase() === lowerCaseHeader
  }
  const own = resolve(parameters.find(isKey) ?? {}, document)
  const key = {
    name: header,
    in: 'header',
    ...field(document, KEY_DESCRIPTION, { type: 'string', minLength: 1, maxLength: MAX_KEY_LENGTH }),
    ...Object.fromEntries(Object.entries(own).filter(([, value]) => value !== undefined)),
    required: required || own.required === true
  }
  return [...parameters.filter(parameter => !isKey(parameter)), key]
}

function withRefusals (
  own: ApiResponse, codes: ProblemCode[], settings: RouteSettings, document: ApiDocument
): ApiResponse {
  const lines = codes.map(code => `- \`${code}\`: ${PROBLEM_KINDS[code].title}`).join('\n')
  // That text is @fastify/swagger's stand-in for no description.
  const description = !own.description || own.description === 'Default Response' ? lines : `${own.description}\n\n${lines}`
  // Only the app knows what its `errorResponse` returns.
  const schema = settings.errorResponse === undefined ? problemSchema(codes) : undefined
  // Swagger 2 has room for one schema.
  if (document.swagger !== undefined) return { ...schema && { schema }, ...own, description }

  const content = { ...own.content }
  for (const mediaType of mediaTypesOf(settings)) {
    const schemas = [content[mediaType]?.schema, schema].filter(known => known !== undefined)
    content[mediaType] = { ...content[mediaType], schema: schemas.length > 1 ? { anyOf: schemas } : schemas[0] ?? {} }
  }
  return { ...own, description, content }
}

function problemSchema (codes: ProblemCode[]): object {
  return {
    type: 'object',
    required: ['type', 'title', 'status', 'detail', 'error', 'error_description'],
    properties: {
      type: { type: 'string' },
      title: { type: 'string' },
      status: { type: 'integer' },
      detail: { type: 'string', description: 'What to do next.' },
      error: { type: 'string', enum: codes },
      error_description: { type: 'string', description: 'The same as `detail`.' }
    }
  }
}

function withHeader (response: ApiResponse, name: string, header: object): ApiResponse {
  const isKnown = Object.keys(response.headers ?? {}).some(known => known.toLowerCase() === name.toLowerCase())
  return isKnown || response.$ref !== undefined
    ? response
    : { ...response, headers: { ...response.headers, [name]: header } }
}

/** A header or a parameter. Swagger 2 spells out its type in place. */
function field (document: ApiDocument, description: string, schema: object): object {
  return document.swagger === undefined ? { description, schema } : { description, ...schema }
}

function resolve<Part extends { $ref?: string }> (part: Part, document: ApiDocument): Part {
  if (part.$ref?.startsWith('#/') !== true) return part
  const target = part.$ref.split('/').slice(1).reduce<unknown>((node, name) => Object(node)[name], document)
  return target as Part | undefined ?? part
}
