// The versions of a page in the open conversation, run beside it, with the ways to ask for another.

import { $, fromTemplate } from "../lib/dom.js";
import { remember, type } from "../lib/fields.js";
import { fixPrompt } from "../lib/pages.js";
import { Preview } from "../view/preview.js";
import { Stepper } from "../view/stepper.js";

export class Versions {
  #preview;
  #stepper = new Stepper("version", (index) => this.show(this.#versions[index].turn.id));
  #form = fromTemplate("change-page");
  #field = remember($("input", this.#form));
  #versions = []; // each `{turn, page}`
  #shown = null;
  #answering = false;
  #send;

  /** `send(prompt, rewrite, putBack)` adds a turn to the conversation. */
  constructor(panel, send) {
    this.#send = send;
    this.#preview = new Preview(panel, (problems) => this.#ask("fix", fixPrompt(problems)));
    $("h2", this.#preview.element).after(this.#stepper.element);
    this.#preview.element.append(this.#form);
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      const prompt = this.#field.value.trim();
      if (!prompt || this.#answering) return;
      type(this.#field, "");
      this.#ask("change", prompt, () => type(this.#field, this.#field.value || prompt));
    };
  }

  /** `turns` are all of the conversation's, each `{turn, page}`, with a page only if its answer holds one. */
  update(turns, answering) {
    this.#versions = turns.filter(({ page }) => page);
    this.#answering = answering;
    for (const button of this.#preview.element.querySelectorAll(".fix, .go")) button.disabled = answering;
    const index = this.#indexOf(this.#shown?.turn.id);
    this.#stepper.show(index, this.#versions.length);
    // A retry has no page until it ends, and meanwhile the old one keeps running.
    if (index >= 0 && this.#preview.isOpen && this.#versions[index].page !== this.#shown.page) {
      this.show(this.#shown.turn.id);
    }
  }

  /** Runs the page that answers a turn, if there is one. */
  show(turnId, { focus = false } = {}) {
    const index = this.#indexOf(turnId);
    if (index < 0) return;
    this.#shown = this.#versions[index];
    this.#stepper.show(index, this.#versions.length);
    this.#preview.run(this.#shown.page, { focus, name: index ? `page-${index + 1}.html` : "page.html" });
  }

  close() {
    this.#shown = null;
    this.#preview.close();
  }

  #indexOf(turnId) {
    return this.#versions.findIndex(({ turn }) => turn.id === turnId);
  }

  #ask(kind, prompt, putBack) {
    const { turn, page } = this.#shown;
    this.#send(prompt, { kind, task: turn.rewrite?.task ?? turn.prompt, page }, putBack);
  }
}
