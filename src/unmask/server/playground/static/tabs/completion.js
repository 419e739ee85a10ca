// Inline completion: asked for when typing pauses, cancelled by the next key, accepted with Tab.

import { call, wasStopped } from "../lib/api.js";
import { $, announce, tell } from "../lib/dom.js";
import { duration } from "../view/figures.js";

const PAUSE_MS = 300;
const HINT = "Pause while typing, or press Ctrl+Space, for a completion.";

export function completeInline(editor, notice) {
  const { field } = editor, status = $("#completion-status"), acceptButton = $("#accept-completion");
  let timer, request, caret;

  function dismiss() {
    clearTimeout(timer);
    request?.abort();
    caret = field.selectionStart;
    if (editor.ghost) editor.suggest(null);
    acceptButton.hidden = true;
    status.textContent = HINT;
  }

  async function ask() {
    dismiss();
    if (field.selectionEnd !== caret || !editor.text.trim()) return;
    const at = caret, began = performance.now();
    const body = { prompt: editor.text.slice(0, at), suffix: editor.text.slice(at), max_tokens: 48, temperature: 0 };
    request = new AbortController();
    status.textContent = "Completing…";
    try {
      const { choices: [{ text }], warning = "" } = await call("fim/completions", body, request.signal);
      const took = duration(performance.now() - began);
      tell(notice);
      status.textContent = `${text.trim() ? `Completed in ${took}.` : "Nothing to add here."} ${warning}`;
      if (!text.trim()) return;
      editor.suggest({ at, text });
      acceptButton.hidden = false;
      announce(`Suggestion: ${text}. Tab accepts it.`);
    } catch (error) {
      if (wasStopped(error)) return;
      status.textContent = HINT;
      tell(notice, error.message);
    }
  }

  function accept() {
    const { at, text } = editor.ghost;
    editor.replace(at, at, text);
    dismiss();
  }

  field.addEventListener("input", (event) => {
    dismiss();
    if (event.inputType?.startsWith("insert")) timer = setTimeout(ask, PAUSE_MS);
  });
  // With nothing to accept, Tab leaves the editor, as it leaves any other field.
  field.addEventListener("keydown", (event) => {
    if (event.key === "Tab" && !event.shiftKey && editor.ghost) accept();
    else if (event.code === "Space" && event.ctrlKey) ask();
    else if (event.key === "Escape") dismiss();
    else return;
    event.preventDefault();
  });
  document.addEventListener("selectionchange", () => {
    if (field.selectionStart !== caret || field.selectionEnd !== caret) dismiss();
  });
  acceptButton.onclick = accept;
  dismiss();
  return { ask, dismiss };
}
