// The parts of CodeMirror that the page uses.

export { defaultKeymap, history, historyKeymap, isolateHistory } from "@codemirror/commands";
export { html, htmlLanguage } from "@codemirror/lang-html";
export { javascript } from "@codemirror/lang-javascript";
export { python } from "@codemirror/lang-python";
export { bracketMatching, HighlightStyle, indentOnInput, indentUnit, syntaxHighlighting } from "@codemirror/language";
export { Annotation, Compartment, EditorState, StateEffect, StateField } from "@codemirror/state";
export { Decoration, drawSelection, EditorView, keymap, lineNumbers, placeholder, WidgetType } from "@codemirror/view";
export { tags } from "@lezer/highlight";
