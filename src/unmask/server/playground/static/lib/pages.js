// Web pages in answers, and the requests that fix or change one.

import { codeIn, parse } from "./markdown.js";
import { answerOf, isFinished } from "./recording.js";

const MAX_PROBLEMS = 3;
const CLOSINGS = {
  fix: "Say in one sentence what causes them. " +
    "Then write the whole corrected page in one ```html block, and change nothing else.",
  change: "Write the whole changed page in one ```html block, and change nothing else.",
};

const isDocument = (code) => /<(!doctype html|html|body)\b/i.test(code);
export const looksLikePage = (text) => /^\s*<(!doctype html|!--|[a-z][\w-]*[\s>])/i.test(text);

/** The page in an answer, on its `own` and `joined` with the styles and scripts given beside it; or nothing. */
function pageIn(answer) {
  const blocks = codeIn(parse(answer));
  const markup = blocks.filter(({ language, code }) =>
    language === "html" || /^\s*<(!doctype html|html|svg)/i.test(code)
  );
  // A repair may quote the faulty lines, or the whole old page, before it gives the new one.
  const page = markup.findLast(({ code }) => isDocument(code)) ?? markup[0];
  if (!page) return;
  const wrapped = (tag, ...languages) =>
    blocks.filter(({ language, code }) => languages.includes(language) && !page.code.includes(code))
      .map(({ code }) => `<${tag}>${code}</${tag}>`);
  const joined = [page.code, ...wrapped("style", "css"), ...wrapped("script", "js", "javascript")].join("\n");
  return { own: page.code, joined };
}

/** What an answer to `turn` comes to: `{page}` if it holds a new version that can run, or else perhaps a `{remark}`. */
export function outcomeOf({ rewrite }, recording) {
  const found = pageIn(answerOf(recording));
  if (!isFinished(recording) && !/<\/html>/i.test(found?.own ?? "")) {
    return found ? { remark: "The page is cut off." } : {};
  }
  if (!rewrite) return { page: found?.joined };
  if (!found || (isDocument(rewrite.page) && !isDocument(found.own))) {
    return { remark: "This answer holds no whole page, so there is no new version." };
  }
  if (found.own.trim() === rewrite.page.trim()) return { remark: "The model left the page as it was." };
  // Beside a rewritten page, other code is a quotation of it, unless the page has no script of its own.
  return { page: /<script>/i.test(found.own) ? found.own : found.joined };
}

export function listed(problems) {
  return problems.slice(0, MAX_PROBLEMS).map((problem) => `- ${problem}`).join("\n");
}

export const fixPrompt = (problems) => `I ran the page, and it has these problems:\n${listed(problems)}`;

/**
 * The request for a turn that alters a page. It is always three messages, so the context never grows, and the old page
 * is the prediction, so the lines that stay cost few passes.
 */
export function rewriting({ prompt, rewrite: { kind, task, page } }) {
  const fenced = "```html\n" + page + "\n```";
  return {
    messages: [
      { role: "user", content: task },
      { role: "assistant", content: fenced },
      { role: "user", content: `${prompt}\n${CLOSINGS[kind]}` },
    ],
    prediction: { type: "content", content: fenced },
    reasoning_effort: "instant",
  };
}
