// A scrubber and a replay over recorded moments. It draws nothing of the answer itself.

import { $, fromTemplate } from "../lib/dom.js";
import { gains } from "../lib/recording.js";

const READABLE_FRAME_MS = 350;

export class Player {
  element = fromTemplate("player");
  #slider = $("input", this.element);
  #button = $(".play", this.element);
  #byPass = $(".by-pass", this.element);
  #script = null;
  #timer = null;
  #onChange;

  /** `onChange` is called whenever `index` or `byPass` has changed. */
  constructor(onChange) {
    this.#onChange = onChange;
    this.#button.onclick = () => this.#timer === null ? this.play() : this.#seek(this.#slider.valueAsNumber);
    this.#slider.oninput = () => this.#seek(this.#slider.valueAsNumber);
    this.#byPass.onclick = () => {
      this.#byPass.setAttribute("aria-pressed", !this.byPass);
      onChange();
    };
    this.load(null);
  }

  get byPass() {
    return this.#byPass.getAttribute("aria-pressed") === "true";
  }

  /** The moment on show, or null when that is the end. */
  get index() {
    return this.#script && this.#slider.value !== this.#slider.max ? this.#slider.valueAsNumber : null;
  }

  /** times: each moment's, in ms. slowdown: of the replay. label(index): names a moment. bars: a height for each. */
  load(script) {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#script = script?.times.length ? script : null;
    this.element.hidden = !this.#script;
    if (!this.#script) return;
    const { times, bars = times.map(() => 0) } = script;
    const tallest = bars.reduce((a, b) => Math.max(a, b), 1);
    $(".track svg", this.element).setAttribute("viewBox", `0 0 ${times.length - 1 || 1} ${tallest}`);
    $(".track path", this.element).setAttribute(
      "d",
      bars.map((height, index) => `M${index - 0.85} ${tallest}v${-height}h.7v${height}`).join(""),
    );
    this.#slider.max = times.length - 1;
    this.#slider.value = this.#slider.max;
    this.#describe();
  }

  play() {
    const { times, slowdown } = this.#script, from = this.index ?? 0;
    const began = performance.now() - slowdown * times[from];
    const step = (index) => {
      const wait = (next) => began + slowdown * times[next] - performance.now();
      while (wait(index + 1) <= 0) index++; // after a delay, skip ahead rather than stretch the clock
      this.#seek(index, index + 1 < times.length ? setTimeout(() => step(index + 1), wait(index + 1)) : null);
    };
    step(from);
  }

  #seek(index, timer = null) {
    clearTimeout(this.#timer);
    this.#timer = timer;
    this.#slider.value = index;
    this.#describe();
    this.#onChange();
  }

  #describe() {
    const { slowdown, label, times } = this.#script, playing = this.#timer !== null;
    const moment = label(this.#slider.valueAsNumber), pace = slowdown > 1 ? `${slowdown}× slower` : "true speed";
    this.#slider.setAttribute("aria-valuetext", moment);
    this.#button.setAttribute("aria-label", playing ? "Pause the replay" : `Replay, ${pace}`);
    this.#button.title = this.#button.getAttribute("aria-label");
    this.element.classList.toggle("playing", playing);
    this.element.classList.toggle("replaying", this.index !== null);
    this.element.style.setProperty("--played", this.index === null ? 1 : this.index / (times.length - 1));
    $(".badge", this.element).textContent = this.index === null ? "" : `Replay · ${playing ? pace : "paused"}`;
    $(".moment", this.element).textContent = moment;
  }
}

/** A script for one recording's frames, slowed until each can be read. */
export function frameByFrame(recording) {
  const { frames } = recording, times = frames.map((frame) => frame.at);
  const usualGap = (times.at(-1) - times[0]) / (times.length - 1) || READABLE_FRAME_MS;
  return {
    times,
    bars: gains(recording),
    slowdown: Math.max(1, Math.round(READABLE_FRAME_MS / usualGap)),
    label: (index) => `pass ${frames[index].pass} of ${frames.at(-1).pass}`,
  };
}
