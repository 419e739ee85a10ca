// CodeMirror, with a suggestion at the caret that is no part of the text.

import * as cm from "../vendor/codemirror.js";

const { tags } = cm;
const LANGUAGES = {
  python: () => [cm.python(), cm.indentUnit.of("    ")],
  javascript: cm.javascript,
  html: cm.html,
};

const colours = cm.HighlightStyle.define([
  { tag: [tags.keyword, tags.tagName, tags.bool, tags.null], color: "var(--keyword)" },
  { tag: [tags.string, tags.regexp], color: "var(--good)" },
  { tag: tags.comment, color: "var(--faint)" },
  { tag: [tags.number, tags.attributeName, tags.className, tags.function(tags.variableName)], color: "var(--name)" },
]);

const theme = cm.EditorView.theme({
  "&": { height: "100%", fontSize: "0.875rem" },
  "&.cm-focused": { outline: "none" },
  ".cm-scroller": { fontFamily: "var(--mono)", fontVariantLigatures: "none", lineHeight: "1.5rem" },
  ".cm-content": { paddingBlock: "0.8rem" },
  ".cm-gutters": { border: "0", background: "var(--sunken)", color: "var(--faint)" },
  ".cm-lineNumbers .cm-gutterElement": { minWidth: "2.8rem", paddingRight: "0.6rem" },
  ".cm-cursor": { borderLeftColor: "var(--ink)" },
  ".cm-selectionBackground": { background: "#7c74ff44 !important" },
  ".cm-placeholder": { color: "var(--faint)" },
  ".ghost": { color: "var(--faint)", textDecoration: "underline dotted", textUnderlineOffset: "0.25em" },
});

class Ghost extends cm.WidgetType {
  constructor(text) {
    super();
    this.text = text;
  }

  get lineBreaks() {
    return this.text.split("\n").length - 1;
  }

  eq(other) {
    return other.text === this.text;
  }

  ignoreEvent() {
    return false;
  }

  toDOM() {
    return Object.assign(document.createElement("span"), { className: "ghost", textContent: this.text });
  }
}

function ghostDecorations(ghost) {
  if (!ghost) return cm.Decoration.none;
  return cm.Decoration.set(cm.Decoration.widget({ widget: new Ghost(ghost.text), side: 1 }).range(ghost.at));
}

const suggestion = cm.StateEffect.define();
const ghostField = cm.StateField.define({
  create: () => null,
  update(ghost, { effects, docChanged }) {
    const effect = effects.find((effect) => effect.is(suggestion));
    if (effect) return effect.value;
    return docChanged ? null : ghost;
  },
  provide: (field) => cm.EditorView.decorations.from(field, ghostDecorations),
});

const fromElsewhere = cm.Annotation.define();

/**
 * Its events: "open"; "select", with `{byPointer}`; and "edit", with
 * `{before, after, from, to, typed, elsewhere}`, where `from` and `to` span what was replaced in `before`.
 */
export class Editor extends EventTarget {
  /** More of CodeMirror's key bindings, for every file that is opened afterwards. */
  keys = [];
  #view;
  #language = new cm.Compartment();

  constructor(element) {
    super();
    // In a shadow root CodeMirror adopts its style sheets. Elsewhere it writes <style>, which the page's policy forbids.
    this.#view = new cm.EditorView({ parent: element.attachShadow({ mode: "open" }) });
  }

  /** Shows another file, with an undo history of its own. */
  open(text, language) {
    const extensions = [
      cm.keymap.of([...this.keys, ...cm.defaultKeymap, ...cm.historyKeymap]),
      cm.history(),
      cm.lineNumbers(),
      cm.drawSelection(), // which stays on show when the focus leaves
      cm.indentOnInput(),
      cm.bracketMatching(),
      cm.syntaxHighlighting(colours),
      cm.placeholder("Write or paste some code"),
      cm.EditorView.contentAttributes.of({ "aria-label": "Code", tabindex: "0" }),
      cm.EditorView.updateListener.of((update) => this.#announce(update)),
      this.#language.of(LANGUAGES[language]()),
      ghostField,
      theme,
    ];
    this.#view.setState(cm.EditorState.create({ doc: text, extensions }));
    this.dispatchEvent(new Event("open"));
  }

  get text() {
    return this.#view.state.doc.toString();
  }

  /** `{from, to, empty}` */
  get selection() {
    return this.#view.state.selection.main;
  }

  /** `{at, text}`, or null. */
  get ghost() {
    return this.#view.state.field(ghostField, false) ?? null;
  }

  focus() {
    this.#view.focus();
  }

  useLanguage(language) {
    this.#view.dispatch({ effects: this.#language.reconfigure(LANGUAGES[language]()) });
  }

  moveTo(at) {
    this.#view.dispatch({ selection: { anchor: at }, scrollIntoView: true });
  }

  suggest(ghost) {
    this.#view.dispatch({ effects: suggestion.of(ghost) });
    if (ghost) this.reveal(ghost.at);
  }

  /** Scrolls so that `at`, and a little of what follows, can be seen. */
  reveal(at) {
    this.#view.dispatch({ effects: cm.EditorView.scrollIntoView(at, { xMargin: 80, yMargin: 60 }) });
  }

  isInView(at) {
    const place = this.#view.coordsAtPos(at);
    const box = this.#view.scrollDOM.getBoundingClientRect();
    if (!place) return false;
    return place.top >= box.top && place.bottom <= box.bottom && place.left >= box.left && place.left <= box.right;
  }

  /** One step to undo. */
  replace(from, to, text) {
    const insert = this.#view.state.toText(text);
    this.#view.dispatch({
      changes: { from, to, insert },
      selection: { anchor: from + insert.length },
      annotations: cm.isolateHistory.of("full"),
      scrollIntoView: true,
    });
    this.focus();
  }

  /** Takes on another tab's text. Only what differs is replaced, so the caret keeps its place. */
  follow(text) {
    const old = this.text;
    if (text === old) return;
    const shorter = Math.min(old.length, text.length);
    let head = 0;
    while (head < shorter && old[head] === text[head]) head++;
    let tail = 0;
    while (head + tail < shorter && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
    const changes = { from: head, to: old.length - tail, insert: text.slice(head, text.length - tail) };
    this.#view.dispatch({ changes, annotations: fromElsewhere.of(true) });
  }

  /** The whole lines that the selection touches, with `margin` more on each side: `{from, to, count}`. */
  selectedLines(margin = 0) {
    const { doc } = this.#view.state;
    const { from, to } = this.selection;
    const first = Math.max(doc.lineAt(from).number - margin, 1);
    const last = Math.min(doc.lineAt(Math.max(from, to - 1)).number + margin, doc.lines);
    return { from: doc.line(first).from, to: doc.line(last).to, count: last - first + 1 };
  }

  #announce({ docChanged, selectionSet, changes, startState, transactions }) {
    const was = (kind) => transactions.some((transaction) => transaction.isUserEvent(kind));
    const send = (name, detail) => this.dispatchEvent(new CustomEvent(name, { detail }));
    if (selectionSet && !docChanged) send("select", { byPointer: was("select.pointer") });
    if (!docChanged) return;
    const bounds = [];
    changes.iterChangedRanges((from, to) => bounds.push(from, to));
    send("edit", {
      before: startState.doc.toString(),
      after: this.text,
      from: bounds[0],
      to: bounds.at(-1),
      typed: was("input"),
      elsewhere: transactions.some((transaction) => transaction.annotation(fromElsewhere)),
    });
  }
}
