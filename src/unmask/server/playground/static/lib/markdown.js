// The Markdown that models write, parsed so that every piece of text keeps its offset in the source.
// That is what lets tokens be marked inside formatted text. HTML and images are not markup here: they stay text.

/** Ends a text that is still being written. Emphasis and code that are open there count as closed. */
export const OPEN_END = "\uFFFC";

const DEEPEST = 8;
const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})\s*([\w#+.-]*)/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+\uFFFC?$/;
const WHOLE_PAGE = /^\s*<(?:!doctype html|html[ >])/i;

const after = (piece, from, to) => ({ text: piece.text.slice(from, to), at: piece.at + from });
const indentOf = (line) => line.text.length - line.text.trimStart().length;
const isBlank = (line) => !line.text.trim();

function linesOf(text) {
  let at = 0;
  return text.split("\n").map((line) => {
    const piece = { text: line.replace(/\r$/, ""), at };
    at += line.length + 1;
    return piece;
  });
}

/** The blocks of `text`. Given a `language`, all of it is code. */
export function parse(text, language = WHOLE_PAGE.test(text) ? "html" : undefined) {
  return language ? [{ type: "code", language, lines: linesOf(text) }] : blocksOf(linesOf(text), 0);
}

function blocksOf(lines, depth) {
  const readers = depth < DEEPEST ? [code, heading, rule, quote, list, table] : [];
  const blocks = [];
  let paragraph = null;
  for (let index = 0; index < lines.length;) {
    let found;
    for (const read of readers) found ||= read(lines, index, depth);
    if (found) blocks.push(found.block);
    if (found || isBlank(lines[index])) paragraph = null;
    else if (paragraph) paragraph.lines.push(lines[index]);
    else blocks.push(paragraph = { type: "paragraph", lines: [lines[index]] });
    index = found ? found.end : index + 1;
  }
  return blocks;
}

/** The index of the first line from `start` on that fails `test`. */
function endOf(lines, start, test) {
  while (start < lines.length && test(lines[start])) start++;
  return start;
}

// Each reader gives the block that starts at `index` and where it ends, or nothing.

function code(lines, index) {
  const [, indent, fence, language] = FENCE.exec(lines[index].text) ?? [];
  if (!fence) return;
  const closing = new RegExp(`^\\s*${fence[0]}{${fence.length},}\\s*${OPEN_END}?$`);
  const end = endOf(lines, index + 1, (line) => !closing.test(line.text));
  const body = lines.slice(index + 1, end).map((line) => after(line, Math.min(indent.length, indentOf(line))));
  return { block: { type: "code", language, lines: body }, end: end + 1 };
}

function heading(lines, index) {
  const match = HEADING.exec(lines[index].text);
  if (!match) return;
  const line = after(lines[index], match[0].length);
  return { block: { type: "heading", level: match[1].length, line }, end: index + 1 };
}

function rule(lines, index) {
  return RULE.test(lines[index].text) && { block: { type: "rule" }, end: index + 1 };
}

function quote(lines, index, depth) {
  const end = endOf(lines, index, (line) => QUOTE.test(line.text));
  const inner = lines.slice(index, end).map((line) => after(line, QUOTE.exec(line.text)[0].length));
  return end > index && { block: { type: "quote", blocks: blocksOf(inner, depth + 1) }, end };
}

function list(lines, index, depth) {
  const first = ITEM.exec(lines[index].text);
  if (!first) return;
  const items = [];
  for (let match = first; match && !match[2] === !first[2]; match = ITEM.exec(lines[index]?.text ?? "")) {
    const [{ length: width }, { length: indent }] = match;
    const end = endOf(lines, index + 1, (line) => isBlank(line) || indentOf(line) > indent + 1);
    const rest = lines.slice(index + 1, end).map((line) => after(line, Math.min(width, indentOf(line))));
    items.push(blocksOf([after(lines[index], width), ...rest], depth + 1));
    index = end;
  }
  return { block: { type: "list", start: first[2], items }, end: index };
}

function table(lines, index) {
  if (!lines[index].text.includes("|") || !TABLE_RULE.test(lines[index + 1]?.text ?? "")) return;
  const end = endOf(lines, index + 2, (line) => line.text.includes("|"));
  const cellsOf = (line) =>
    Array.from(line.text.trimEnd().matchAll(/(?:^\s*\||^|\|)(?!$)((?:\\.|[^|])*)/dg))
      .map((match) => after(line, ...match.indices[1]));
  return { block: { type: "table", rows: [lines[index], ...lines.slice(index + 2, end)].map(cellsOf) }, end };
}

// Lengths are bounded, so that a line of unclosed markers takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_#|<>~$])/,
    /(?<ticks>`{1,3})(?!`)(?<code>.{1,400}?)(?:\k<ticks>|(?<=\uFFFC)$)/,
    /(?<!!)\[(?<a>[^[\]]{1,200})\]\((?<href>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,80}\)){1,600})\)/,
    /(?<![\w*])\*\*(?=[^\s])(?<strong>.{1,400}?)(?:(?<=\S)\*\*(?!\*)|(?<=\uFFFC)$)/,
    /(?<![\w*])(?<mark>[*_])(?=[^\s*_])(?<em>.{1,400}?)(?<=[^\s*_])\k<mark>(?!\w)/,
    /~~(?=\S)(?<del>.{1,400}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "dg",
);

/** The spans of one line: pieces of text, and `{tag, href, spans}` around them. */
export function spansOf(line, depth = 0) {
  const spans = [];
  let from = 0;
  for (const match of depth < DEEPEST ? line.text.matchAll(INLINE) : []) {
    const tag = ["escaped", "code", "a", "strong", "em", "del"].find((name) => match.groups[name]);
    const inner = after(line, ...match.indices.groups[tag]);
    spans.push(after(line, from, match.index));
    if (tag === "escaped") spans.push(inner);
    else spans.push({ tag, href: match.groups.href, spans: tag === "code" ? [inner] : spansOf(inner, depth + 1) });
    from = match.index + match[0].length;
  }
  return [...spans, after(line, from)];
}

/** Every code block among `blocks`, however deep, as `{language, code}`. */
export function codeIn(blocks) {
  return blocks.flatMap((block) => {
    if (block.type !== "code") return codeIn(block.blocks ?? block.items?.flat() ?? []);
    const code = block.lines.map((line) => line.text).join("\n").replace(OPEN_END, "");
    return { language: block.language.toLowerCase(), code };
  });
}
