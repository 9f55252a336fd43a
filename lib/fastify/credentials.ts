import type { FastifyRequest } from 'fastify'

/** The request's credentials as one text, to be hashed, or '' when it has none. */
export function credentialsOf ({ headers, raw: { rawHeaders } }: FastifyRequest): string {
  // A hook may have deleted or masked what it read, which must not make all callers look alike.
  let authorization: string | undefined
  let cookie: string | undefined
  let apiKey: string | undefined
  for (let i = 0; i < rawHeaders.length; i += 2) {
    const name = rawHeaders[i]!
    const value = rawHeaders[i + 1]!
    if (isNamed(name, 'authorization')) authorization ??= value
    else if (isNamed(name, 'cookie')) cookie = cookie === undefined ? value : `${cookie}; ${value}`
    else if (isNamed(name, 'x-api-key')) apiKey = apiKey === undefined ? value : `${apiKey}, ${value}`
  }
  const sent = asText(authorization, cookie, apiKey)

  // And what a hook has put there, from a header of the app's own, may be all that tells callers apart.
  const { authorization: seenAuthorization = authorization, cookie: seenCookie = cookie, 'x-api-key': seenApiKey = apiKey } = headers
  if (seenAuthorization === authorization && seenCookie === cookie && seenApiKey === apiKey) return sent
  return `${sent}\n${asText(seenAuthorization, seenCookie, seenApiKey)}`
}

function asText (authorization: string | undefined, cookie: string | undefined, apiKey: string | string[] | undefined): string {
  if (!authorization && !cookie && !apiKey) return ''
  return `${normalizeScheme(authorization ?? '')}\n${sortCookies(cookie ?? '')}\n${String(apiKey ?? '')}`
}

function isNamed (name: string, lowerCase: string): boolean {
  return name.length === lowerCase.length && name.toLowerCase() === lowerCase
}

// Only a scheme ignores letter case. A value with no space in it is a bare secret.
function normalizeScheme (authorization: string): string {
  const schemeEnd = authorization.indexOf(' ')
  if (schemeEnd === -1) return authorization
  return `${authorization.slice(0, schemeEnd).toLowerCase()} ${authorization.slice(schemeEnd).trimStart()}`
}

// The sort is stable and by name: of two cookies with one name, the first is the one that counts.
function sortCookies (cookie: string): string {
  if (!cookie.includes(';')) return cookie
  return cookie.split(';').map(pair => pair.trim()).filter(pair => pair !== '')
    .map(pair => ({ name: pair.split('=', 1)[0]!.trimEnd(), pair }))
    .sort((a, b) => a.name < b.name ? -1 : a.name > b.name ? 1 : 0)
    .map(({ pair }) => pair).join(';')
}
