/**
 * Escapes the characters that a terminal would obey or hide, such as control codes and right-to-left overrides.
 * Keys and step results come from outside, and JSON.stringify leaves most of those as they are. The escapes are
 * JSON's own, so JSON stays valid and keeps its value. Line feeds are kept.
 */
export function printable (text: string): string {
  return text.replace(/(?!\n)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, character =>
    character.split('').map(unit => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`).join(''))
}
