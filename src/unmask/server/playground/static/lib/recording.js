// One answer as it really arrived: the server's frames, each with the time since the request was sent.
// A recording is plain data, so that it can be stored.

import { stream, wasStopped } from "./api.js";

const NOTHING = { places: 0, tokens: 0, passes: 0 };

export const isSettled = (place) => place.state === "settled" || place.state === "corrected";
export const textOf = (places) => places.map((place) => place.text).join("");
export const blankRecording = () => ({ frames: [], ms: 0, ending: "interrupted" });

/** A copy of an unfinished recording, for `record` to carry on. */
export function resumed(recording) {
  const { frames, ms, language, reasoning, reasoningMs } = recording;
  const { tokens, passes } = figuresOf(recording);
  const places = settledPrefix(placesAfter(recording)).length;
  // Reading the text again is a pass too.
  const earlier = { places, tokens, passes: passes + 1 };
  return { ...blankRecording(), frames: [...frames], ms, language, reasoning, reasoningMs, earlier };
}

/** Fills `recording` from a request, calling `onNews` with each chunk. Never throws: see `ending` and `error`. */
export async function record(recording, route, body, signal, onNews = () => {}) {
  const began = performance.now() - recording.ms;
  try {
    for await (const chunk of stream(route, body, signal)) {
      recording.ms = performance.now() - began;
      take(recording, chunk);
      onNews();
    }
  } catch (error) {
    Object.assign(recording, wasStopped(error) ? { ending: "stopped" } : { ending: "failed", error: error.message });
  }
  return recording;
}

function take(recording, chunk) {
  const choice = chunk.choices?.[0];
  const thought = choice?.delta?.reasoning_content;
  if (thought) {
    recording.reasoning = (recording.reasoning ?? "") + thought;
    recording.reasoningMs = recording.ms - (recording.reasoningAt ??= recording.ms);
  }
  if (chunk.diffusion_meta) addFrame(recording, frameOf(chunk.diffusion_meta, recording));
  if (chunk.prompt_progress) recording.progress = chunk.prompt_progress;
  recording.ending = choice?.finish_reason ?? recording.ending;
  for (const field of ["usage", "timings", "warning"]) recording[field] ??= chunk[field];
}

/** Frames are empty while the model thinks. One of them is kept, or a replay would begin with a long wait. */
function addFrame({ frames, reasoning }, frame) {
  if (reasoning && frames.length === 1 && !frames[0].tokens.length && !frame.tokens.length) frames.pop();
  frames.push(frame);
}

/** The places and passes of a continued answer count on from its earlier ones. */
function frameOf({ pass, first, tokens }, { ms, earlier = NOTHING }) {
  const shifted = (place) => typeof place.pass === "number" ? { ...place, pass: earlier.passes + place.pass } : place;
  return { at: ms, pass: earlier.passes + pass, first: earlier.places + first, tokens: tokens.map(shifted) };
}

/** Steps through the frames, yielding the places as each one leaves them. The array is reused. */
function* states(frames) {
  const places = [];
  for (const frame of frames) {
    places.length = frame.first;
    for (const place of frame.tokens) places.push(place);
    yield [frame, places];
  }
}

/** The places after the first `count` frames. */
export function placesAfter({ frames }, count = frames.length) {
  let places = [];
  for ([, places] of states(frames.slice(0, count)));
  return places;
}

export function settledPrefix(places) {
  const open = places.findIndex((place) => !isSettled(place));
  return open < 0 ? places : places.slice(0, open);
}

export const answerOf = (recording) => textOf(settledPrefix(placesAfter(recording)));
export const isFinished = (recording) => recording.ending === "stop";
export const isEmpty = (recording) => !recording.reasoning && !answerOf(recording);

/** How many places each frame settled. */
export function gains({ frames }) {
  let before = [];
  return Array.from(states(frames), ([frame, places]) => {
    const gain = frame.tokens.filter((place, index) => isSettled(place) && !before[frame.first + index]).length;
    before = places.map(isSettled);
    return gain;
  });
}

/** Speed is delivered tokens over the request's whole wall time, as this browser saw it. */
export function figuresOf(recording) {
  const settled = placesAfter(recording).filter(isSettled);
  const { usage, timings, earlier = NOTHING } = recording;
  const tokens = usage ? earlier.tokens + usage.completion_tokens : settled.length;
  const passes = timings ? earlier.passes + timings.forward_passes : recording.frames.at(-1)?.pass ?? 0;
  const withThePrompt = settled.filter((place) => place.pass === 0).length;
  const answers = (place) => isSettled(place) && place.text.trim();
  return {
    tokens,
    passes,
    firstMs: recording.frames.find((frame) => frame.tokens.some(answers))?.at,
    perSecond: recording.ms ? 1000 * tokens / recording.ms : 0,
    perPass: passes ? (tokens - withThePrompt) / passes : 1,
  };
}
