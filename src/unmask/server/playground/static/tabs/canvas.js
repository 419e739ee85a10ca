// Text with blanks, for models that see both sides of a gap.

import { $, announce, patch, prefersStillness, submitOnEnter, tell } from "../lib/dom.js";
import { remember, type } from "../lib/fields.js";
import { blankRecording, figuresOf, placesAfter, record, textOf } from "../lib/recording.js";
import { Runner } from "../lib/runner.js";
import { holdHeight, paced, token } from "../view/denoising.js";
import { drawPairs, duration } from "../view/figures.js";
import { frameByFrame, Player } from "../view/player.js";
import { offerFor, STARTERS } from "./starters.js";

const BLANK = "___";
const MAX_BLANKS = 64;

const panel = $("#canvas");
const form = $("form", panel);
const notice = $(".notice", panel);
const sheet = $("#sheet");
const text = remember($("#canvas-text"));
const sliders = ["block-length", "threshold", "longest-blank"].map((id) => remember($(`#${id}`)));
const runner = new Runner(form, text);
const player = new Player(draw);
sheet.after(player.element);

let recording = blankRecording();
let live = false;

function draw() {
  const { index, byPass } = player;
  const places = placesAfter(recording, index === null ? undefined : index + 1);
  const { tokens, passes } = figuresOf(recording);
  holdHeight(sheet, live || index !== null);
  patch(sheet, places.map((place) => token(place, place.text, byPass)));
  const figures = [
    [duration(recording.ms), "in all"],
    [tokens, tokens === 1 ? "token" : "tokens"],
    [passes, passes === 1 ? "pass" : "passes"],
  ];
  drawPairs($(".figures", panel), recording.timings ? figures : []);
}

function showValues() {
  for (const slider of sliders) $(".value", slider.parentElement).textContent = slider.value;
}

async function fill(signal) {
  const [block_length, threshold, max_tokens] = sliders.map((slider) => slider.valueAsNumber);
  const body = { text: text.value, max_tokens, diffusion: { block_length, threshold } };
  recording = blankRecording();
  live = true;
  player.load(null);
  await record(recording, "fill", body, signal, prefersStillness() ? undefined : paced(draw));
  if (signal.replaced) return;
  live = false;
  tell(notice, recording.error);
  player.load(frameByFrame(recording));
  announce(textOf(placesAfter(recording)));
  draw();
}

form.onsubmit = (event) => {
  event.preventDefault();
  const blanks = text.value.match(/_{3,}/g)?.length ?? 0;
  if (!blanks) return tell(notice, "There is no blank to fill; type three underscores where a word should go.");
  if (blanks > MAX_BLANKS) return tell(notice, `This text has ${blanks} blanks, and the most is ${MAX_BLANKS}.`);
  tell(notice);
  runner.run(fill);
};
form.addEventListener("input", showValues);
submitOnEnter(text);
$("#add-blank").onclick = () => {
  text.setRangeText(BLANK, text.selectionStart, text.selectionEnd, "end");
  type(text, text.value);
  text.focus();
};
offerFor(text, $(".starters", panel), STARTERS.canvas);
showValues();
