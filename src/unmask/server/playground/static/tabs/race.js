// The same prompt decoded two ways. The runs take turns, and nothing but a status is drawn while one is timed.

import { $, announce, fromTemplate, offer, prefersStillness, submitOnEnter, tell } from "../lib/dom.js";
import { answerOf, blankRecording, figuresOf, placesAfter, record } from "../lib/recording.js";
import { remember, type } from "../lib/fields.js";
import { drawPlaces, holdHeight } from "../view/denoising.js";
import { drawFigures, duration } from "../view/figures.js";
import { Player } from "../view/player.js";
import { STARTERS } from "./starters.js";

const FAIR = { temperature: 0, seed: 0, cache_prompt: false, max_tokens: 256 };
const TICK_MS = 25;

const panel = $("#race"), form = $("form", panel), notice = $(".notice", panel), prompt = remember($("#race-prompt"));
const player = new Player(draw);
const lanes = ["In parallel", "One token at a time"].map((name) => {
  const element = fromTemplate("lane");
  $("h3", element).textContent = name;
  $(".lanes", panel).append(element);
  return { name, element, recording: blankRecording() };
});
$(".lanes", panel).before(player.element);

let running = null;

export function adapt({ decodings }) {
  // A model with no plain decoding fills one place a pass when none can pass the threshold.
  const ways = decodings.includes("plain")
    ? [decodings[0], "plain"].map((decoding) => ({ decoding }))
    : [0.9, 1].map((threshold) => ({ diffusion: { threshold } }));
  ways.forEach((fields, index) => {
    lanes[index].fields = fields;
    $(".chip", lanes[index].element).textContent = fields.decoding ?? `threshold ${fields.diffusion.threshold}`;
  });
}

function draw() {
  const now = player.index === null ? Infinity : player.index * TICK_MS;
  for (const { element, recording } of lanes) {
    const { frames, ms } = recording, open = now < ms, text = $(".prose", element);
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
  const words = text.split(/\s+/), runs = words.slice(5).map((_, index) => words.slice(index, index + 6).join(" "));
  return new Set(runs).size < 0.7 * runs.length;
}

function verdict() {
  const [fast, slow] = lanes.map(({ recording }) => ({ text: answerOf(recording), ...figuresOf(recording) }));
  return [
    `${(fast.perSecond / slow.perSecond).toFixed(1)}× the speed`,
    fast.text === slow.text ? "The texts are identical." : "The texts differ, so this compares tokens per second.",
    `${fast.passes} passes against ${slow.passes}.`,
    loops(fast.text) ? "This answer repeats itself, which is easy to draft: the ratio flatters." : "",
  ];
}

function report(headline = "", ...details) {
  $("#ratio").textContent = headline;
  $("#race-details").textContent = details.join(" ").trim();
  announce([headline, ...details].join(" "));
}

async function race(messages, signal) {
  const recordings = [];
  for (const { name, fields } of lanes) {
    report(`Run ${recordings.length + 1} of 2`, `${name}. Both are shown once they are timed.`);
    const recording = await record(blankRecording(), "chat/completions", { messages, ...FAIR, ...fields }, signal);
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

form.onsubmit = async (event) => {
  event.preventDefault();
  if (running || !prompt.value.trim()) return;
  running = new AbortController();
  form.classList.add("running");
  tell(notice);
  for (const lane of lanes) lane.recording = blankRecording();
  player.load(null);
  draw();
  await race([{ role: "user", content: prompt.value }], running.signal);
  form.classList.remove("running");
  running = null;
};
submitOnEnter(prompt);
$(".stop", form).onclick = () => {
  running?.abort();
  prompt.focus();
};
panel.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
offer($(".starters", panel), STARTERS.race, ({ text }) => {
  type(prompt, text);
  form.requestSubmit();
});
