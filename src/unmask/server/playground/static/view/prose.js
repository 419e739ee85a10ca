// Draws parsed Markdown. Every piece of text goes through `paint`, which may mark the tokens in it.

import { copy, h } from "../lib/dom.js";
import { highlight } from "../lib/highlight.js";
import { codeIn, spansOf } from "../lib/markdown.js";

/** Highlighted code, an element for each line. A line is `{text, at}`, and so is what `paint` gets. */
export function codeLines(lines, language, paint) {
  return highlight(lines.map((line) => line.text), language).map((runs, index) => {
    const { text, at } = lines[index];
    const draw = ({ kind, from, to }) => {
      const painted = paint({ text: text.slice(from, to), at: at + from });
      return kind ? h("span", { class: `syntax-${kind}` }, painted) : painted;
    };
    return h("span", { class: "line" }, runs.map(draw), "\n");
  });
}

export function prose(blocks, paint) {
  const link = (href) => href ? { href, title: href, target: "_blank", rel: "noopener noreferrer" } : {};
  const span = (part) => part.tag ? h(part.tag, link(part.href), part.spans.map(span)) : paint(part);
  const inline = (line) => spansOf(line).flatMap(span);
  const row = (tag) => (cells) => h("tr", {}, cells.map((cell) => h(tag, {}, inline(cell))));

  const draw = {
    paragraph: ({ lines }) => h("p", {}, lines.map((line, index) => [index > 0 && h("br", {}), inline(line)])),
    heading: ({ level, line }) => h(`h${Math.min(level + 1, 6)}`, {}, inline(line)),
    rule: () => h("hr", {}),
    quote: ({ blocks }) => h("blockquote", {}, prose(blocks, paint)),
    list: ({ start, items }) => h(start ? "ol" : "ul", { start }, items.map((item) => h("li", {}, prose(item, paint)))),
    table: ({ rows: [head, ...body] }) =>
      h("table", {}, h("thead", {}, row("th")(head)), h("tbody", {}, body.map(row("td")))),
    code: (block) => {
      const onclick = (event) => copy(event.currentTarget, codeIn([block])[0].code);
      const button = h("button", { type: "button", class: "quiet copy", "aria-label": "Copy code", onclick }, "Copy");
      return h(
        "figure",
        {},
        h("figcaption", {}, h("span", {}, block.language), button),
        h("pre", {}, h("code", {}, codeLines(block.lines, block.language, paint))),
      );
    },
  };
  return blocks.map((block) => draw[block.type](block));
}
