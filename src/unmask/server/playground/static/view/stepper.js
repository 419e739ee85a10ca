// "‹ 2 of 3 ›", for stepping between alternatives. It hides unless there are several.

import { $, fromTemplate } from "../lib/dom.js";

export class Stepper {
  element = fromTemplate("stepper");
  #previous = $(".previous", this.element);
  #next = $(".next", this.element);
  #index = 0;
  #count = 0;

  /** `noun` names one of the alternatives. */
  constructor(noun, onStep) {
    const step = (by) => () => {
      const index = this.#index + by;
      if (index >= 0 && index < this.#count) onStep(index);
    };
    this.#previous.ariaLabel = `Previous ${noun}`;
    this.#previous.onclick = step(-1);
    this.#next.ariaLabel = `Next ${noun}`;
    this.#next.onclick = step(1);
  }

  show(index, count) {
    this.#index = index;
    this.#count = count;
    this.element.hidden = count < 2 || index < 0;
    $("span", this.element).textContent = `${index + 1} of ${count}`;
    // Not `disabled`, which would drop the focus.
    this.#previous.ariaDisabled = index === 0;
    this.#next.ariaDisabled = index === count - 1;
  }
}
