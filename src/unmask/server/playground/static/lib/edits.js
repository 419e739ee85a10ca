// The user's latest edits to a file, from which the model guesses the next one.

import { unified } from "./diff.js";

const MAX_EDITS = 5;

export class Edits {
  #edits = []; // each `{before, after}`, whole texts
  #caret = null; // where the last edit ended, if typing there would carry it on

  clear() {
    this.#edits = [];
    this.#caret = null;
  }

  /** `from` to `to` of `before` has been replaced, which gave `after`. */
  add({ before, after, from, to, typed }) {
    const end = to + after.length - before.length;
    const carriesOn = this.#caret !== null && from <= this.#caret && this.#caret <= to;
    const pastedLines = typed && after.slice(from, end).trim().includes("\n");
    this.#caret = end;
    // Pasted lines are material to work on, and as an edit they would hide the small ones that follow.
    if (pastedLines) this.#caret = null;
    else if (carriesOn) this.#edits.at(-1).after = after;
    else this.#edits = [...this.#edits, { before, after }].slice(-MAX_EDITS);
  }

  /** Unified diffs, oldest first. */
  diffs(path) {
    return this.#edits.map(({ before, after }) => unified(path, before, after)).filter(Boolean).join("\n");
  }
}
