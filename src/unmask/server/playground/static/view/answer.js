// One answer in a conversation: live at first, then with its figures, its replay and its buttons.

import { $, copy, fromTemplate, tell } from "../lib/dom.js";
import { answerOf, placesAfter, settledPrefix } from "../lib/recording.js";
import { drawPlaces, holdHeight, paced } from "./denoising.js";
import { drawFigures } from "./figures.js";
import { frameByFrame, Player } from "./player.js";
import { pageIn, runPage } from "./preview.js";

const ENDINGS = {
  length: "The answer reached the length limit.",
  stopped: "Stopped.",
  interrupted: "The page was closed before this answer was finished.",
};

export class Answer {
  element = fromTemplate("answer");
  #text = $(".prose", this.element);
  #player = new Player(() => this.#draw());
  #recording;
  #live = false;

  /** `showsDrafts` says whether the live view is wanted just now. */
  constructor(onRetry, showsDrafts) {
    this.showsDrafts = showsDrafts;
    $(".retry", this.element).onclick = onRetry;
    $(".copy", this.element).onclick = (event) => copy(event.currentTarget, answerOf(this.#recording));
    $("footer", this.element).before(this.#player.element);
  }

  refresh = paced(() => this.#live && this.#draw());

  show(recording, { live = false } = {}) {
    this.#recording = recording;
    this.#live = live;
    this.element.setAttribute("aria-busy", live);
    this.#player.load(live ? null : frameByFrame(recording));
    holdHeight(this.#text, false);
    drawPlaces(this.#text, []);

    const page = !live && pageIn(answerOf(recording)), run = $(".run", this.element);
    run.hidden = !page;
    run.onclick = () => runPage(page);
    tell($(".remark", this.element), live ? "" : [ENDINGS[recording.ending], recording.warning].join(" ").trim());
    tell($(".notice", this.element), recording.error);
    this.#draw();
  }

  #draw() {
    const recording = this.#recording, { index, byPass } = this.#player;
    const open = this.#live || index !== null;
    let places = placesAfter(recording, index === null ? undefined : index + 1);
    if (this.#live && !this.showsDrafts()) {
      places = settledPrefix(places).map(({ text }) => ({ text, state: "settled" }));
    }

    holdHeight(this.#text, open);
    drawPlaces(this.#text, places, { open, byPass: byPass && !this.#live, language: recording.language });
    if (index !== null) $(".trail", this.#text)?.scrollIntoView({ block: "nearest" });
    drawFigures($(".figures", this.element), recording);
  }
}
