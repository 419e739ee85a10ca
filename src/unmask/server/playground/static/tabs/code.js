// The Code tab: the editor, and changes to it from the edit route, shown as a diff before they are made.

import { call, wasStopped } from "../lib/api.js";
import { diff, unified } from "../lib/diff.js";
import { $, announce, h, offer, patch, tell } from "../lib/dom.js";
import { remember, type } from "../lib/fields.js";
import { Editor } from "../view/editor.js";
import { drawPairs, duration } from "../view/figures.js";
import { runPage } from "../view/preview.js";
import { completeInline } from "./completion.js";
import { STARTERS } from "./starters.js";

const FILE_NAMES = { python: "main.py", javascript: "main.js", html: "index.html" };
const NEXT_EDIT_MARGIN = 6; // lines on each side of the caret

const panel = $("#code"), form = $("form", panel), notice = $(".notice", panel), review = $("#review");
const editor = new Editor($(".editor", panel));
const language = remember($("#language")), instruction = remember($("#instruction"));
remember(editor.field);
const completion = completeInline(editor, notice);

let running = null;
let baseline = editor.text; // what has changed since is the history that a next edit is guessed from

function useLanguage() {
  editor.language = language.value;
  editor.draw();
  $("#run-page").hidden = language.value !== "html";
}

function closeReview() {
  running?.abort();
  if (review.contains(document.activeElement)) editor.field.focus();
  review.hidden = true;
}

function tagged(from, to, guessing) {
  const { text, field } = editor, path = FILE_NAMES[language.value], caret = field.selectionStart;
  const region = guessing ? `${text.slice(from, caret)}<|cursor|>${text.slice(caret, to)}` : text.slice(from, to);
  return [
    "<|current_file_content|>",
    `current_file_path: ${path}`,
    `${text.slice(0, from)}<|code_to_edit|>`,
    region,
    `<|/code_to_edit|>${text.slice(to)}`,
    "<|/current_file_content|>",
    "<|edit_diff_history|>",
    guessing ? unified(path, baseline, text) : "",
    "<|/edit_diff_history|>",
  ].join("\n");
}

function showReview({ from, to }, reply, ms) {
  const before = editor.text.slice(from, to), after = reply.choices[0].message.content.slice(4, -4); // its fence
  const cut = reply.choices[0].finish_reason === "length", lines = after === before ? [] : diff(before, after);
  const count = (sign) => lines.filter((line) => line.sign === sign).length;
  const nothing = cut ? "The change was cut short; select less code." : "The model would change nothing.";
  const summary = lines.length ? `${count("+")} added, ${count("-")} removed` : nothing;

  const line = ({ sign, text }) => h({ "+": "ins", "-": "del", " ": "span" }[sign], { "data-sign": sign }, text, "\n");
  patch($(".diff", review), lines.map(line));
  drawPairs($(".figures", review), [[duration(ms), "in all"], [reply.timings.forward_passes, "passes"]]);
  tell($("h3", review), summary);
  tell($(".remark", review), reply.warning);
  announce(summary);
  $(".diff", review).hidden = $("#apply").hidden = !lines.length;
  $("#apply").onclick = () => {
    editor.replace(from, to, after);
    completion.dismiss();
  };
  review.hidden = false;
  review.scrollIntoView({ block: "nearest" });
  $(lines.length ? "#apply" : "#discard").focus();
}

/** With no instruction, the model guesses the next edit from the last ones. */
async function change(range, instruction) {
  if (running) return;
  closeReview();
  completion.dismiss();
  tell(notice);
  running = new AbortController();
  form.classList.add("running");
  const messages = [{ role: "user", content: tagged(range.from, range.to, !instruction) }], began = performance.now();
  try {
    const reply = await call("edit/completions", { messages, instruction, temperature: 0 }, running.signal);
    showReview(range, reply, performance.now() - began);
  } catch (error) {
    if (!wasStopped(error)) tell(notice, error.message);
  }
  form.classList.remove("running");
  running = null;
}

form.onsubmit = (event) => {
  event.preventDefault();
  const selected = editor.field.selectionStart < editor.field.selectionEnd;
  change(selected ? editor.selectedLines() : { from: 0, to: editor.text.trimEnd().length }, instruction.value);
};
$("#next-edit").onclick = () => change(editor.selectedLines(NEXT_EDIT_MARGIN));
$("#discard").onclick = closeReview;
$(".stop", form).onclick = () => {
  closeReview();
  instruction.focus();
};
$("#run-page").onclick = () => runPage(editor.text);
language.addEventListener("input", useLanguage);
editor.field.addEventListener("input", closeReview); // a diff holds only for the text that it was made from
editor.field.addEventListener("blur", () => {
  const { from, to } = editor.selectedLines(), lines = editor.text.slice(from, to).split("\n").length;
  const selected = editor.field.selectionStart < editor.field.selectionEnd;
  $("#scope").textContent = selected ? `the ${lines > 1 ? `${lines} selected lines` : "selected line"}` : "the file";
});
panel.addEventListener("keydown", (event) => event.key === "Escape" && closeReview());

offer($(".starters", panel), STARTERS.code, (starter) => {
  type(language, starter.language);
  editor.replace(0, editor.text.length, baseline = starter.code);
  completion.dismiss();
  if (!starter.instruction) return completion.ask();
  type(instruction, starter.instruction);
  form.requestSubmit();
});
useLanguage();
