// Text with blanks, for models that see both sides of a gap.

import { $, announce, offer, patch, prefersStillness, submitOnEnter, tell } from "../lib/dom.js";
import { blankRecording, figuresOf, placesAfter, record, textOf } from "../lib/recording.js";
import { remember, type } from "../lib/fields.js";
import { holdHeight, paced, token } from "../view/denoising.js";
import { drawPairs, duration } from "../view/figures.js";
import { frameByFrame, Player } from "../view/player.js";
import { STARTERS } from "./starters.js";

const panel = $("#canvas"), form = $("form", panel), notice = $(".notice", panel), sheet = $("#sheet");
const text = remember($("#canvas-text"));
const sliders = ["block-length", "threshold", "longest-blank"].map((id) => remember($(`#${id}`)));
const player = new Player(draw);
sheet.after(player.element);

let recording = blankRecording(), running = null;

function draw() {
  const { index, byPass } = player, places = placesAfter(recording, index === null ? undefined : index + 1);
  const { tokens, passes } = figuresOf(recording);
  holdHeight(sheet, running || index !== null);
  patch(sheet, places.map((place) => token(place, place.text, byPass)));
  const figures = [[duration(recording.ms), "in all"], [tokens, "tokens"], [passes, "passes"]];
  drawPairs($(".figures", panel), recording.timings ? figures : []);
}

function showValues() {
  for (const slider of sliders) $(".value", slider.parentElement).textContent = slider.value;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  const [block_length, threshold, max_tokens] = sliders.map((slider) => slider.valueAsNumber);
  const body = { text: text.value, max_tokens, diffusion: { block_length, threshold } };
  running = new AbortController();
  form.classList.add("running");
  tell(notice);
  player.load(null);
  await record(
    recording = blankRecording(),
    "fill",
    body,
    running.signal,
    prefersStillness() ? undefined : paced(draw),
  );
  running = null;
  form.classList.remove("running");
  tell(notice, recording.error);
  player.load(frameByFrame(recording));
  announce(textOf(placesAfter(recording)));
  draw();
};
form.addEventListener("input", showValues);
submitOnEnter(text);
$(".stop", form).onclick = () => {
  running?.abort();
  text.focus();
};
panel.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
$("#add-blank").onclick = () => {
  text.setRangeText("___", text.selectionStart, text.selectionEnd, "end");
  type(text, text.value);
  text.focus();
};
offer($(".starters", panel), STARTERS.canvas, (starter) => {
  type(text, starter.text);
  form.requestSubmit();
});
showValues();
