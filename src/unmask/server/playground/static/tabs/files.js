// The Code tab's files. Each is saved as it is typed, and two tabs that show the same one keep in step.

import { byCreation, files, loaded, newId, stamp } from "../lib/database.js";
import { $, h, patch } from "../lib/dom.js";
import { looksLikePage } from "../lib/pages.js";

const LAST_OPEN = "unmask.file";

const blank = (language, text = "") => ({ id: newId(), created: stamp(), language, text });

/** The first line that says something, which for a page is its title. */
function titleOf({ text }) {
  const title = /<title>([^<]+)/i.exec(text)?.[1] ?? /\S.*/.exec(text)?.[0];
  return title?.trim().slice(0, 40) ?? "Empty file";
}

/** `onLanguage` is called whenever the language or the text may have changed. */
export function manageFiles(editor, onLanguage) {
  const list = $("#files");
  const language = $("#language");
  let current;

  function drawList() {
    const shown = [current, ...files.all().filter(({ id }) => id !== current.id)].sort(byCreation);
    patch(list, shown.map((file) => h("option", { value: file.id }, titleOf(file))));
    list.value = current.id;
    language.value = current.language;
    onLanguage();
  }

  function open(file) {
    current = file;
    sessionStorage.setItem(LAST_OPEN, file.id);
    editor.open(file.text, file.language);
    drawList();
  }

  function openLatest() {
    open(files.all().sort((a, b) => a.updated - b.updated).at(-1) ?? blank("python"));
  }

  function save(changes) {
    files.put({ ...current, ...changes, updated: stamp() });
  }

  files.watch(({ id, record, elsewhere }) => {
    if (id === current.id) {
      if (!record) return openLatest();
      const before = current;
      current = record;
      if (record.language !== before.language) editor.useLanguage(record.language);
      if (elsewhere) editor.follow(record.text);
    }
    drawList();
  });

  editor.addEventListener("edit", ({ detail: { before, after, from, to, elsewhere } }) => {
    if (elsewhere) return;
    const replacedAll = !(before.slice(0, from) + before.slice(to)).trim();
    save(replacedAll && looksLikePage(after) ? { text: after, language: "html" } : { text: after });
  });
  language.oninput = () => save({ language: language.value });
  list.oninput = () => open(files.get(list.value) ?? current);
  $("#new-file").onclick = () => {
    if (current.text) open(blank(current.language));
    editor.focus();
  };
  $("#delete-file").onclick = () => {
    if (!current.text || confirm(`Delete “${titleOf(current)}”?`)) files.delete(current.id);
  };

  const lastOpen = sessionStorage.getItem(LAST_OPEN);
  open(blank("python"));
  loaded.then(() => {
    if (current.text) drawList();
    else if (files.get(lastOpen)) open(files.get(lastOpen));
    else openLatest();
  });

  return {
    /** Opens `text` as a new file, which is saved once it is changed. */
    openNew: (language, text) => open(blank(language, text)),
  };
}
