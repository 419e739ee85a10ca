// The one request that a form has running, and its Stop button.

import { $, onEscape } from "./dom.js";

export class Runner {
  #form;
  #controller = null;

  /** `field` gets the focus back from Stop. */
  constructor(form, field) {
    this.#form = form;
    $(".stop", form).onclick = () => {
      this.stop();
      field.focus();
    };
    onEscape(form.closest("[role=tabpanel]"), () => this.stop());
  }

  stop() {
    this.#controller?.abort();
  }

  /** Runs `work(signal)` in place of what was running. Work whose signal has `replaced` set must draw nothing more. */
  async run(work) {
    if (this.#controller) this.#controller.signal.replaced = true;
    this.stop();
    const controller = new AbortController();
    this.#controller = controller;
    this.#form.classList.add("running");
    await work(controller.signal);
    if (controller.signal.replaced) return;
    this.#controller = null;
    this.#form.classList.remove("running");
  }
}
