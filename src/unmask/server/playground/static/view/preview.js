// Runs a web page that the model wrote. preview.html, and the headers it is served with, are the sandbox.

import { $, tell } from "../lib/dom.js";
import { codeIn, parse } from "../lib/markdown.js";

const dialog = $("#preview"), stage = $(".stage", dialog), problem = $(".notice", dialog);

/** The page in an answer, joined with the styles and scripts given beside it; or nothing. */
export function pageIn(answer) {
  const blocks = codeIn(parse(answer));
  const page = blocks.find(({ language, code }) => language === "html" || /^\s*<(!doctype html|html|svg)/i.test(code));
  const wrapped = (tag, ...languages) =>
    blocks.filter(({ language, code }) => languages.includes(language) && !page.code.includes(code))
      .map(({ code }) => `<${tag}>${code}</${tag}>`);
  return page && [page.code, ...wrapped("style", "css"), ...wrapped("script", "js", "javascript")].join("\n");
}

export function runPage(html) {
  const frame = document.createElement("iframe");
  frame.sandbox = "allow-scripts allow-forms allow-pointer-lock";
  frame.title = "The page that the model wrote";
  frame.src = "playground/preview.html";
  frame.addEventListener("load", () => frame.contentWindow.postMessage(html, "*"), { once: true });
  tell(problem);
  stage.replaceChildren(frame);
  $(".restart", dialog).onclick = () => runPage(html);
  if (!dialog.open) dialog.showModal();
  frame.focus();
}

dialog.addEventListener("close", () => stage.replaceChildren());

addEventListener("message", ({ source, data }) => {
  if (!source || source !== stage.firstChild?.contentWindow) return;
  if (data?.close) dialog.close();
  else if (problem.hidden) tell(problem, `The page says: ${String(data?.problem).slice(0, 300)}`);
});
