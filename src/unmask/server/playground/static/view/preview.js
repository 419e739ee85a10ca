// Runs a web page beside a tab, and lists what goes wrong in it.
// preview.html, and the headers it is served with, are the sandbox. Nothing that comes out of it is trusted.

import { $, download, fromTemplate, h, patch, tell } from "../lib/dom.js";
import { guardLoops } from "../lib/loops.js";

const SANDBOX = "allow-scripts allow-forms allow-modals allow-pointer-lock";
const MAX_LENGTH = 300; // characters of one problem or message
const MAX_ENTRIES = 20; // of each kind
const PING_MS = 1000;
const MAX_UNANSWERED_PINGS = 8;
const BLANK = "The page stays blank.";
const HANGS = "The page hangs.";

function shorten(text) {
  return text.length > MAX_LENGTH ? `${text.slice(0, MAX_LENGTH - 1).toWellFormed()}…` : text;
}

export class Preview {
  element = fromTemplate("preview");
  #stage = $(".stage", this.element);
  #panel;
  #html = "";
  #name;
  #problems = new Set();
  #messages = []; // each `{text, count}`
  #blank = false;
  #watchdog;
  #unanswered = 0;
  #inDialog = false;
  #opener = null;

  /** `onFix` gets the problems, as sentences. */
  constructor(panel, onFix) {
    this.#panel = panel;
    panel.append(this.element);
    $(".fix", this.element).onclick = () => onFix(this.#allProblems());
    $(".restart", this.element).onclick = () => this.run(this.#html, { name: this.#name, focus: true });
    $(".halt", this.element).onclick = () => this.#halt("The page is stopped.");
    $(".download", this.element).onclick = () => download(this.#name, this.#html, "text/html");
    $(".close", this.element).onclick = () => {
      this.close();
      this.#opener?.focus();
    };
    addEventListener("message", ({ source, data }) => {
      if (source && source === this.#frame?.contentWindow) this.#hear(Object(data));
    });
  }

  get isOpen() {
    return !this.element.hidden;
  }

  get #frame() {
    return $("iframe", this.#stage);
  }

  /** `name` is the file's, if it is downloaded. */
  run(html, { name = "page.html", focus = false } = {}) {
    this.#halt();
    this.#html = html;
    this.#name = name;
    this.#problems.clear();
    this.#messages = [];
    this.#blank = false;
    this.#draw();
    if (!this.element.contains(document.activeElement)) this.#opener = document.activeElement;
    this.element.hidden = false;
    this.#panel.classList.add("previewing");

    const frame = document.createElement("iframe");
    frame.sandbox = SANDBOX;
    frame.title = "The running page";
    frame.src = "playground/preview.html";
    const start = () => frame.contentWindow.postMessage({ html: guardLoops(html), focus }, "*");
    frame.addEventListener("load", start, { once: true });
    this.#stage.append(frame);
    if (focus) frame.focus();
    this.#watchdog = setInterval(() => this.#ping(), PING_MS);
  }

  close() {
    this.#halt();
    this.element.hidden = true;
    this.#panel.classList.remove("previewing");
  }

  #halt(why) {
    clearInterval(this.#watchdog);
    this.#unanswered = 0;
    this.#inDialog = false;
    this.#frame?.remove();
    tell($("p", this.#stage), why);
  }

  #fail(problem) {
    this.#problems = new Set([problem, ...this.#problems]);
    this.#blank = false;
    this.#halt("The page was stopped.");
  }

  /** Counts pings and not time, so that a tab which the browser has put to sleep is not taken for a hang. */
  #ping() {
    if (this.#inDialog) return;
    if (++this.#unanswered <= MAX_UNANSWERED_PINGS) return this.#frame.contentWindow.postMessage({ ping: true }, "*");
    this.#fail(HANGS);
    this.#draw();
  }

  #hear({ kind, text, line, blank }) {
    const said = typeof text === "string" ? text : "";
    if (kind === "pong") {
      this.#unanswered = 0;
      if (typeof blank !== "boolean" || blank === this.#blank) return;
      this.#blank = blank;
    } else if (kind === "dialog" || kind === "resume") this.#inDialog = kind === "dialog";
    else if (kind === "fatal") this.#fail(this.#located(said, line));
    else if (kind === "problem" && this.#problems.size < MAX_ENTRIES) this.#problems.add(this.#located(said, line));
    else if (kind === "message") this.#addMessage(shorten(said));
    else return;
    this.#draw();
  }

  #located(text, line) {
    const source = Number.isInteger(line) ? this.#html.split("\n")[line - 1]?.trim() : undefined;
    return shorten(source ? `${text.replace(/\.$/, "")}, at line ${line}: \`${source}\`` : text);
  }

  #addMessage(text) {
    const last = this.#messages.at(-1);
    if (last?.text === text) last.count++;
    else this.#messages = [...this.#messages, { text, count: 1 }].slice(-MAX_ENTRIES);
  }

  #allProblems() {
    return this.#blank ? [...this.#problems, BLANK] : [...this.#problems];
  }

  #draw() {
    const problems = this.#allProblems();
    const messages = $(".messages", this.element);
    const item = (text) => h("li", {}, text);
    $(".problems", this.element).hidden = !problems.length;
    patch($(".problems ul", this.element), problems.map(item));
    messages.hidden = !this.#messages.length;
    patch($("ul", messages), this.#messages.map(({ text, count }) => item(count > 1 ? `${text} (×${count})` : text)));
    messages.scrollTop = messages.scrollHeight;
  }
}
