// A question and its answer: live at first, then with its figures, its replay and its buttons.

import { $, copy, fromTemplate, h, patch, tell } from "../lib/dom.js";
import { outcomeOf } from "../lib/pages.js";
import { answerOf, blankRecording, isFinished, placesAfter, settledPrefix } from "../lib/recording.js";
import { drawPlaces, holdHeight, paced } from "./denoising.js";
import { counted, drawFigures, duration } from "./figures.js";
import { frameByFrame, Player } from "./player.js";
import { Stepper } from "./stepper.js";

const ENDINGS = {
  length: "The answer reached the length limit.",
  stopped: "Stopped.",
  interrupted: "The page was closed before this answer was finished.",
};
const UNANSWERED = { recording: blankRecording(), writing: false };

export class Turn {
  element = fromTemplate("turn");
  /** The web page in the answer on show, if it is whole. */
  page;
  #text = $(".prose", this.element);
  #thinking = $(".thinking", this.element);
  #player = new Player(() => this.#draw());
  #stepper = new Stepper("answer", (index) => this.#actions.choose(this.#answers[index]));
  #turn;
  #actions;
  #answers = [];
  #recording;
  #live = false;
  #wasThinking = false;

  /** `actions` has `retry`, `carryOn`, `run`, `choose(answer)`, and `showsDrafts`: whether the live view is wanted. */
  constructor(turn, actions) {
    this.#turn = turn;
    this.#actions = actions;
    const pictures = turn.images.map((src) => h("img", { src, alt: "An image you sent" }));
    patch($(".question", this.element), [...pictures, h("p", {}, turn.prompt)]);
    $(".retry", this.element).onclick = actions.retry;
    $(".continue", this.element).onclick = actions.carryOn;
    $(".run", this.element).onclick = actions.run;
    $(".copy", this.element).onclick = (event) => copy(event.currentTarget, answerOf(this.#recording));
    $("footer", this.element).before(this.#player.element);
    $(".figures", this.element).after(this.#stepper.element);
  }

  refresh = paced(() => this.#live && this.#draw());

  show(answers, chosen = UNANSWERED) {
    const { recording, writing: live } = chosen;
    this.#answers = answers;
    this.#stepper.show(answers.indexOf(chosen), answers.length);
    if (recording === this.#recording && live === this.#live) return;
    if (!(live && this.#live)) {
      holdHeight(this.#text, false);
      drawPlaces(this.#text, []);
    }
    this.#recording = recording;
    this.#live = live;
    $(".answer", this.element).setAttribute("aria-busy", live);
    this.#player.load(live ? null : frameByFrame(recording));

    const { page, remark } = live ? {} : outcomeOf(this.#turn, recording);
    const remarks = live ? [] : [ENDINGS[recording.ending], remark, recording.warning];
    this.page = page;
    $(".run", this.element).hidden = !page;
    $(".continue", this.element).hidden = isFinished(recording) || !answerOf(recording) || Boolean(recording.language);
    tell($(".remark", this.element), remarks.filter(Boolean).join(" "));
    tell($(".notice", this.element), recording.error);
    this.#draw();
  }

  #draw() {
    const recording = this.#recording;
    const { index, byPass } = this.#player;
    const open = this.#live || index !== null;
    let places = placesAfter(recording, index === null ? undefined : index + 1);
    if (!open || (this.#live && !this.#actions.showsDrafts())) {
      places = settledPrefix(places).map((place) => ({ ...place, state: "settled" }));
    }

    holdHeight(this.#text, open);
    drawPlaces(this.#text, places, { open, byPass: byPass && !this.#live, language: recording.language });
    if (index !== null) $(".trail", this.#text)?.scrollIntoView({ block: "nearest" });
    drawFigures($(".figures", this.element), recording);
    this.#drawProgress();
    this.#drawThinking(this.#live && !answerOf(recording).trim());
  }

  #drawProgress() {
    const { processed = 0, total = 0 } = this.#recording.progress ?? {};
    const reading = $(".reading", this.element);
    reading.hidden = !this.#live || processed >= total;
    if (reading.hidden) return;
    $("progress", reading).value = processed / total;
    $("span", reading).textContent = `Reading ${processed.toLocaleString("en")} of ${counted(total, "token")}`;
  }

  /** It unfolds when thinking begins, and folds when it ends. In between, the user may do either. */
  #drawThinking(unanswered) {
    const { reasoning = "", reasoningMs } = this.#recording;
    const thinking = unanswered && Boolean(reasoning);
    const text = $("p", this.#thinking);
    this.#thinking.hidden = !reasoning.trim();
    this.#thinking.classList.toggle("live", thinking);
    if (thinking !== this.#wasThinking) this.#thinking.open = thinking;
    this.#wasThinking = thinking;
    if (this.#thinking.hidden) return;
    $("summary", this.#thinking).textContent = thinking ? "Thinking…" : `Thought for ${duration(reasoningMs)}`;
    patch(text, [reasoning.trim()]);
  }
}
