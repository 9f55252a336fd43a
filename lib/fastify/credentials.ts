import type { FastifyRequest } from 'fastify'

/** The request's credentials as one text, to be hashed, or '' when it has none. */
export function credentialsOf ({ headers, raw: { rawHeaders } }: FastifyRequest): string {
  let { authorization, cookie, 'x-api-key': apiKey } = headers
  // An authentication hook may have deleted what it read, which must not make all callers look alike.
  for (let i = 0; i < rawHeaders.length; i += 2) {
    const name = rawHeaders[i]!
    if (isNamed(name, 'authorization')) authorization ??= rawHeaders[i + 1]
    else if (isNamed(name, 'cookie')) cookie ??= rawHeaders[i + 1]
    else if (isNamed(name, 'x-api-key')) apiKey ??= rawHeaders[i + 1]
  }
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
