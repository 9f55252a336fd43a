import { existsSync, readFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import t from 'tap'
import { pages } from './docs/examples.js'
import { ROOT } from './docs/project.js'

function proseOf (file: string): string {
  return readFileSync(file, 'utf8').replace(/^( *)```[^]*?^\1```/gm, '')
}

/** The anchors that GitHub gives a page's headings. A repeated heading gets a number. */
function anchorsOf (file: string): Set<string> {
  const anchors = new Set<string>()
  for (const [, heading] of proseOf(file).matchAll(/^#+ (.+)$/gm)) {
    const slug = heading.toLowerCase().replace(/[^\p{L}\p{N} _-]/gu, '').replaceAll(' ', '-')
    let anchor = slug
    for (let repeats = 1; anchors.has(anchor); repeats++) anchor = `${slug}-${repeats}`
    anchors.add(anchor)
  }
  return anchors
}

function resolves (from: string, link: string): boolean {
  const [path, anchor] = link.split('#').map(decodeURIComponent)
  const target = path === '' ? from : join(dirname(from), path)
  return existsSync(target) && (anchor === undefined || anchorsOf(target).has(anchor))
}

t.test('every relative link and anchor in the Markdown files resolves', async t => {
  const links = pages().flatMap(page => [...proseOf(join(ROOT, page)).matchAll(/\]\(([^)\s]+)/g)]
    .map(([, link]) => ({ page, link }))
    .filter(({ link }) => !URL.canParse(link)))
  t.ok(links.some(({ link }) => link.includes('.md#')), 'links are found')
  t.same(links.filter(({ page, link }) => !resolves(join(ROOT, page), link)), [])
})
