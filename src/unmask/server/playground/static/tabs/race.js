// The same prompt decoded two ways. The runs take turns, and nothing but a status is drawn while one is timed.

import { $, announce, fromTemplate, prefersStillness, submitOnEnter, tell } from "../lib/dom.js";
import { remember } from "../lib/fields.js";
import { answerOf, blankRecording, figuresOf, placesAfter, record } from "../lib/recording.js";
import { Runner } from "../lib/runner.js";
import { drawPlaces, holdHeight } from "../view/denoising.js";
import { counted, drawFigures, duration } from "../view/figures.js";
import { Player } from "../view/player.js";
import { offerFor, STARTERS } from "./starters.js";

const FAIR = { temperature: 0, seed: 0, cache_prompt: false, max_tokens: 256 };
const TICK_MS = 25;

const panel = $("#race");
const form = $("form", panel);
const notice = $(".notice", panel);
const prompt = remember($("#race-prompt"));
const runner = new Runner(form, prompt);
const player = new Player(draw);
const lanes = ["In parallel", "One token at a time"].map((name) => {
  const element = fromTemplate("lane");
  $("h3", element).textContent = name;
  $(".lanes", panel).append(element);
  return { name, element, recording: blankRecording() };
});
$(".lanes", panel).before(player.element);

export function adapt({ decodings }) {
  // Thinking would use up the race's tokens before there was any answer to show.
  const causal = [decodings[0], "plain"].map((decoding) => ({ decoding, reasoning_effort: "instant" }));
  // A model with no plain decoding fills one place a pass when none can pass the threshold.
  const anyOrder = [0.9, 1].map((threshold) => ({ diffusion: { threshold } }));
  const ways = decodings.includes("plain") ? causal : anyOrder;
  ways.forEach((fields, index) => lanes[index].fields = fields);
}

function draw() {
  const now = player.index === null ? Infinity : player.index * TICK_MS;
  for (const { element, recording } of lanes) {
    const { frames, ms } = recording;
    const open = now < ms;
    const text = $(".prose", element);
    const shown = frames.filter((frame) => frame.at <= now);
    holdHeight(text, open);
    drawPlaces(text, placesAfter(recording, shown.length), { open, byPass: player.byPass });
    drawFigures($(".figures", element), open ? { frames: shown, ms: now } : recording);
    $(".clock", element).textContent = ms ? duration(Math.min(now, ms)) : "";
    $("progress", element).value = ms && figuresOf({ frames: shown }).tokens / figuresOf({ frames }).tokens || 0;
    element.classList.toggle("finished", ms > 0 && !open);
  }
}

/** As the benchmarks define it: fewer than 70% of the six-word runs are distinct. */
function loops(text) {
  const words = text.split(/\s+/);
  const runs = words.slice(5).map((_, index) => words.slice(index, index + 6).join(" "));
  return new Set(runs).size < 0.7 * runs.length;
}

function verdict() {
  const results = lanes.map(({ name, recording }) => ({ name, text: answerOf(recording), ...figuresOf(recording) }));
  const [parallel, serial] = results;
  const [winner, loser] = results.toSorted((a, b) => b.perSecond - a.perSecond);
  const ratio = (winner.perSecond / loser.perSecond).toFixed(1);
  return [
    Number(ratio) > 1 ? `${winner.name} wins, ${ratio}× as fast` : "A tie",
    parallel.text === serial.text
      ? "The texts are identical."
      : "The texts differ, so this compares tokens per second.",
    `${counted(parallel.passes, "pass", "passes")} of the model against ${serial.passes}.`,
    loops(parallel.text) ? "This answer repeats itself, which is easy to draft: the ratio flatters." : "",
  ];
}

function report(headline = "", ...details) {
  $("#ratio").textContent = headline;
  $("#race-details").textContent = details.join(" ").trim();
  announce([headline, ...details].join(" "));
}

async function race(signal) {
  const messages = [{ role: "user", content: prompt.value }];
  tell(notice);
  for (const lane of lanes) lane.recording = blankRecording();
  player.load(null);
  draw();

  const recordings = [];
  for (const { name, fields } of lanes) {
    report(`Run ${recordings.length + 1} of 2`, `${name}. Both are shown once they are timed.`);
    const recording = await record(blankRecording(), "chat/completions", { messages, ...FAIR, ...fields }, signal);
    if (signal.replaced) return;
    if (!recording.timings) {
      report();
      return tell(notice, recording.error);
    }
    recordings.push(recording);
  }
  lanes.forEach((lane, index) => lane.recording = recordings[index]);
  const longest = Math.max(...recordings.map((recording) => recording.ms));
  const times = Array.from({ length: Math.ceil(longest / TICK_MS) + 1 }, (_, index) => index * TICK_MS);
  player.load({ times, slowdown: 1, label: (index) => duration(Math.min(times[index], longest)) });
  report(...verdict());
  draw();
  $("#verdict").scrollIntoView();
  if (!prefersStillness()) player.play();
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (prompt.value.trim()) runner.run(race);
};
submitOnEnter(prompt);
offerFor(prompt, $(".starters", panel), STARTERS.race);
