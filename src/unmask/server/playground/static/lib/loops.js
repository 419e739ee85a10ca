// Some browsers run a preview on the playground's own thread, where an endless loop would freeze both.
// So each loop of a page calls a guard on every round. preview.html defines it.

import { htmlLanguage } from "../vendor/codemirror.js";

// This can stand before any statement, with or without braces, and needs nothing after it.
const GUARD = " if(__unmaskLoop());else ";
// Of each kind of loop, the part that its body follows.
const HEADS = {
  DoStatement: ["do"],
  ForStatement: ["ForSpec", "ForInSpec", "ForOfSpec"],
  WhileStatement: ["ParenthesizedExpression"],
};

/** `html` with those calls, and with every line where it was. */
export function guardLoops(html) {
  const bodies = [];
  htmlLanguage.parser.parse(html).iterate({
    enter({ name, to, node }) {
      // A head with no end is a mistake, which the browser should report as the page made it.
      if (HEADS[node.parent?.name]?.includes(name) && !node.lastChild?.type.isError) bodies.push(to);
    },
  });
  bodies.sort((a, b) => a - b);
  return [0, ...bodies].map((from, index) => html.slice(from, bodies[index])).join(GUARD);
}
