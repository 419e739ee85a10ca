// A code editor: a real textarea, so that undo, input methods and screen readers work, with its text made
// transparent over a highlighted copy. The copy is also where a suggestion shows.

import { $, h, patch } from "../lib/dom.js";
import { parse } from "../lib/markdown.js";
import { codeLines } from "./prose.js";

export class Editor {
  language = "";
  /** `{at, text}`: offered at the caret, and not part of the text. */
  ghost = null;

  constructor(element) {
    this.field = $("textarea", element);
    this.copy = $("pre", element);
    this.field.addEventListener("input", () => this.suggest(null));
    this.field.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.isComposing || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      this.#breakLine();
    });
  }

  get text() {
    return this.field.value;
  }

  suggest(ghost) {
    this.ghost = ghost;
    this.draw();
  }

  draw() {
    const { ghost } = this, [{ lines }] = parse(this.text, "text");
    const offered = ghost && h("span", { class: "ghost" }, ghost.text);
    const paint = ({ text, at }) =>
      ghost && at < ghost.at && ghost.at <= at + text.length
        ? [text.slice(0, ghost.at - at), offered, text.slice(ghost.at - at)]
        : text;
    const drawn = codeLines(lines, this.language, paint);
    drawn[lines.findIndex((line) => line.at === ghost?.at)]?.children.unshift(offered);
    patch(this.copy, drawn);
  }

  /** As typing would, so that it can be undone. */
  replace(from, to, text) {
    this.field.focus();
    this.field.setSelectionRange(from, to);
    if (document.execCommand("insertText", false, text)) return;
    this.field.setRangeText(text, from, to, "end");
    this.field.dispatchEvent(new Event("input"));
  }

  /** The offsets of the whole lines that the selection touches, with `margin` more on each side. */
  selectedLines(margin = 0) {
    const { selectionStart: start, selectionEnd: end } = this.field, [{ lines }] = parse(this.text, "text");
    const lineOf = (offset) => lines.findLastIndex((line) => line.at <= offset);
    const last = lines[Math.min(lineOf(Math.max(start, end - 1)) + margin, lines.length - 1)];
    return { from: lines[Math.max(lineOf(start) - margin, 0)].at, to: last.at + last.text.length };
  }

  #breakLine() {
    const { selectionStart: start, selectionEnd: end } = this.field;
    const line = this.text.slice(this.selectedLines().from, start);
    const deeper = /[:{([]\s*$/.test(line) ? " ".repeat(this.language === "python" ? 4 : 2) : "";
    this.replace(start, end, `\n${/^[ \t]*/.exec(line)[0]}${deeper}`);
  }
}
