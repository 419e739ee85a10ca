// The Code tab: the editor, and changes to it from the edit route, shown as a diff before they are made.

import { call, wasStopped } from "../lib/api.js";
import { diff } from "../lib/diff.js";
import { $, announce, h, onEscape, patch, tell } from "../lib/dom.js";
import { Edits } from "../lib/edits.js";
import { remember, type } from "../lib/fields.js";
import { listed, looksLikePage } from "../lib/pages.js";
import { Runner } from "../lib/runner.js";
import { Editor } from "../view/editor.js";
import { counted, drawPairs, duration } from "../view/figures.js";
import { Preview } from "../view/preview.js";
import { completeInline } from "./completion.js";
import { manageFiles } from "./files.js";
import { offer, STARTERS } from "./starters.js";

const FILE_NAMES = { python: "main.py", javascript: "main.js", html: "index.html" };
const NEXT_EDIT_MARGIN = 6; // lines on each side of the caret
const DIFF_TAGS = { "+": "ins", "-": "del", " ": "span" };
const DIFF_CONTEXT = 3; // unchanged lines shown around a change

const panel = $("#code");
const form = $("#change-code");
const notice = $("#code-notice");
const review = $("#review");
const language = $("#language");
const instruction = remember($("#instruction"));
const runner = new Runner(form, instruction);
const editor = new Editor($("#source"));
const edits = new Edits();
const completion = completeInline(editor, notice);
const preview = new Preview(panel, (problems) => change(wholeFile(), `Fix these problems:\n${listed(problems)}`));

const wholeFile = () => ({ from: 0, to: editor.text.trimEnd().length });

function closeReview() {
  runner.stop();
  if (review.contains(document.activeElement)) editor.focus();
  review.hidden = true;
}

function tagged({ from, to }, guessing) {
  const { text } = editor;
  const path = FILE_NAMES[language.value];
  const caret = editor.selection.from;
  const region = guessing ? `${text.slice(from, caret)}<|cursor|>${text.slice(caret, to)}` : text.slice(from, to);
  return [
    "<|current_file_content|>",
    `current_file_path: ${path}`,
    `${text.slice(0, from)}<|code_to_edit|>`,
    region,
    `<|/code_to_edit|>${text.slice(to)}`,
    "<|/current_file_content|>",
    "<|edit_diff_history|>",
    guessing ? edits.diffs(path) : "",
    "<|/edit_diff_history|>",
  ].join("\n");
}

/** The changed lines with a few around them. Each stretch that is left out becomes one row. */
function diffRows(lines) {
  const near = (index) => lines.slice(Math.max(index - DIFF_CONTEXT, 0), index + DIFF_CONTEXT + 1);
  const shown = lines.map((_, index) => near(index).some(({ sign }) => sign !== " "));
  return lines.flatMap(({ sign, text }, index) => {
    if (shown[index]) return h(DIFF_TAGS[sign], { "data-sign": sign }, text, "\n");
    return index === 0 || shown[index - 1] ? h("span", { class: "skipped" }, "⋯\n") : [];
  });
}

function summarise(lines, cutShort) {
  const count = (sign) => lines.filter((line) => line.sign === sign).length;
  if (lines.length) return `${counted(count("+"), "line")} added, ${count("-")} removed`;
  return cutShort ? "The change was cut short; select less code." : "The model would change nothing.";
}

/** The focus stays where it is: the user may be typing, and a space would press a button. */
function showReview({ from, to }, reply, ms) {
  const [{ message, finish_reason }] = reply.choices;
  const before = editor.text.slice(from, to);
  const after = message.content.slice("```\n".length, -"\n```".length);
  const lines = after === before ? [] : diff(before, after);
  const summary = summarise(lines, finish_reason === "length");
  const passes = reply.timings.forward_passes;

  patch($(".diff", review), diffRows(lines));
  drawPairs($(".figures", review), [[duration(ms), "in all"], [passes, passes === 1 ? "pass" : "passes"]]);
  tell($("h3", review), summary);
  tell($(".remark", review), reply.warning);
  announce(summary);
  $(".diff", review).hidden = !lines.length;
  $("#apply").hidden = !lines.length;
  $("#apply").onclick = () => {
    editor.replace(from, to, after);
    if (preview.isOpen) preview.run(editor.text);
  };
  review.hidden = false;
  review.scrollIntoView({ block: "nearest" });
}

/** With no instruction, the model guesses the next edit from the last ones. */
function change(range, instruction) {
  closeReview();
  completion.dismiss();
  tell(notice);
  if (!editor.text.trim()) return tell(notice, "There is no code to change yet; write or paste some first.");
  const messages = [{ role: "user", content: tagged(range, !instruction) }];
  const began = performance.now();
  runner.run(async (signal) => {
    try {
      const reply = await call("edit/completions", { messages, instruction, temperature: 0 }, signal);
      showReview(range, reply, performance.now() - began);
    } catch (error) {
      if (!wasStopped(error)) tell(notice, error.message);
    }
  });
}

function showScope() {
  const { count } = editor.selectedLines();
  const lines = count > 1 ? `the ${count} selected lines` : "the selected line";
  $("#scope").textContent = editor.selection.empty ? "the file" : lines;
}

form.onsubmit = (event) => {
  event.preventDefault();
  change(editor.selection.empty ? wholeFile() : editor.selectedLines(), instruction.value);
};
$("#next-edit").onclick = () => change(editor.selectedLines(NEXT_EDIT_MARGIN));
$("#discard").onclick = closeReview;
$("#run-page").onclick = () => preview.run(editor.text, { focus: true });
onEscape(panel, () => {
  completion.dismiss();
  closeReview();
});

for (const event of ["open", "edit", "select"]) editor.addEventListener(event, showScope);
for (const event of ["open", "edit"]) editor.addEventListener(event, closeReview); // a diff holds for one text only
editor.addEventListener("edit", ({ detail }) => edits.add(detail));
editor.addEventListener("open", () => {
  edits.clear();
  preview.close();
});

const files = manageFiles(editor, () => {
  $("#run-page").hidden = language.value !== "html" && !looksLikePage(editor.text);
});

offer($(".starters", panel), STARTERS.code, (starter) => {
  files.openNew(starter.language, starter.code);
  editor.moveTo(starter.code.length);
  editor.focus();
  if (!starter.instruction) return completion.ask();
  if (!instruction.value.trim()) type(instruction, starter.instruction);
  change(wholeFile(), starter.instruction);
});
