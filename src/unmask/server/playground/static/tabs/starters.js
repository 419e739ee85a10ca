// Things to try. Each was run at temperature 0, the canvas's on smol-diffusion: run a new one before adding it.

import { h, patch } from "../lib/dom.js";
import { keep, recall, type } from "../lib/fields.js";

export const STARTERS = {
  chat: [
    { title: "Code", text: "Write a Python function that checks whether a number is prime." },
    { title: "Explain", text: "Explain what a hash table is in three sentences." },
    { title: "List", text: "Give me five tips for a good night's sleep." },
    { title: "Web page", text: "Write an HTML page with a button that rolls a die and shows the result." },
  ],
  race: [
    { title: "Code", text: "Write a Python function that checks whether a number is prime." },
    { title: "Prose", text: "Explain how vaccines work in one paragraph." },
  ],
  code: [
    {
      title: "Complete",
      text: "a function from its name",
      language: "python",
      code: 'def is_palindrome(text):\n    """Whether text reads the same in both directions."""\n    ',
    },
    {
      title: "Change",
      text: "add type hints",
      language: "python",
      code: "def mean(numbers):\n    total = sum(numbers)\n    return total / len(numbers)\n",
      instruction: "Add type hints.",
    },
  ],
  canvas: [
    { title: "Places", text: "The capital of France is ___, and the capital of Italy is ___." },
    {
      title: "Time",
      text: "The sun rises in the ___ and sets in the ___. A week has seven ___, and a year has twelve ___.",
    },
  ],
};

/** Buttons that each hand one of `starters` to `choose`. */
export function offer(parent, starters, choose) {
  const button = (starter) => {
    const attributes = { type: "button", onclick: () => choose(starter) };
    return h("button", attributes, h("b", {}, starter.title), h("span", {}, starter.text));
  };
  patch(parent, starters.map(button));
}

/** Starters that fill `field` and submit it. What the user had written there is set aside as one more button. */
export function offerFor(field, parent, starters) {
  const name = `${field.id}-set-aside`;
  let setAside = recall(name) ?? [];

  function choose({ text, own }) {
    const written = field.value;
    const isOwn = written.trim() && !starters.some((starter) => starter.text === written);
    setAside = [...new Set(isOwn ? [...setAside, written] : setAside)].filter((other) => other !== text);
    keep(name, setAside);
    draw();
    type(field, text);
    if (own) field.focus();
    else field.form.requestSubmit();
  }

  function draw() {
    offer(parent, [...starters, ...setAside.map((text) => ({ title: "Your text", text, own: true }))], choose);
  }
  draw();
}
