// Inline completion: asked for when typing pauses, cancelled by the next key, accepted with Tab.

import { call, wasStopped } from "../lib/api.js";
import { $, announce, tell } from "../lib/dom.js";
import { duration } from "../view/figures.js";

const PAUSE_MS = 300;
const HINT = "Pause while typing, or press Ctrl+Space, for a completion.";

export function completeInline(editor, notice) {
  const status = $("#completion-status");
  const acceptButton = $("#accept-completion");
  let timer;
  let request;

  function dismiss() {
    clearTimeout(timer);
    request?.abort();
    if (editor.ghost) editor.suggest(null);
    acceptButton.hidden = true;
    status.textContent = HINT;
  }

  async function ask() {
    dismiss();
    const { text: source, selection: { from: at, empty } } = editor;
    if (!empty || !source.trim()) return;
    const body = { prompt: source.slice(0, at), suffix: source.slice(at), max_tokens: 48, temperature: 0 };
    const began = performance.now();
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

  /** A suggestion that has been scrolled out of sight is shown first. With none, Tab leaves the editor. */
  function accept() {
    if (!editor.ghost) return false;
    const { at, text } = editor.ghost;
    if (editor.isInView(at)) editor.replace(at, at, text);
    else editor.reveal(at);
    return true;
  }

  editor.keys.push({ key: "Tab", run: accept }, { key: "Ctrl-Space", run: ask, preventDefault: true });
  editor.addEventListener("open", dismiss);
  editor.addEventListener("edit", ({ detail: { typed, before, after, from, to } }) => {
    const inserted = after.length > before.length - (to - from);
    dismiss();
    if (typed && inserted) timer = setTimeout(ask, PAUSE_MS);
  });
  editor.addEventListener("select", ({ detail: { byPointer } }) => {
    // Taking a suggestion away moves the lines below it, which must not happen under a pressed button.
    if (byPointer && editor.ghost) addEventListener("click", dismiss, { once: true });
    else dismiss();
  });
  acceptButton.onclick = accept;
  return { ask, dismiss };
}
