// The answers that this browser tab is writing, one at most in each conversation. They go on whichever is open.

import { answers, conversations, newId, stamp } from "../lib/database.js";
import { answerOf, blankRecording, isEmpty, isFinished, record, resumed } from "../lib/recording.js";
import { chosenAnswer, turnsOf } from "./conversations.js";
import { requestFor } from "./settings.js";

const SAVE_EVERY_MS = 1000;

const running = new Map(); // by conversation: `{answer, controller}`

export const isAnswering = (conversation) => running.has(conversation);
export const stopAnswering = (conversation) => running.get(conversation)?.controller.abort();

function save(answer) {
  if (conversations.get(answer.conversation)) answers.put(answer);
}

export function chooseAnswer(answer) {
  answer.chosen = stamp();
  save(answer);
}

function request(turn, begun) {
  const textOf = (answer) => answer ? answerOf(answer.recording) : "";
  const earlier = turnsOf(turn.conversation).filter((other) => other.created < turn.created);
  return requestFor(turn, earlier.map((turn) => ({ turn, answer: textOf(chosenAnswer(turn)) })), begun);
}

async function write(answer, body, onNews) {
  const controller = new AbortController();
  running.set(answer.conversation, { answer, controller });
  answer.writing = true;
  save(answer);
  const saving = setInterval(() => save(answer), SAVE_EVERY_MS);
  await record(answer.recording, "chat/completions", body, controller.signal, onNews);
  clearInterval(saving);
  running.delete(answer.conversation);
  answer.writing = false;
  save(answer);
}

/** Writes another answer to `turn`, and gives its recording. No earlier answer is lost by it. */
export async function answerTurn(turn, onNews) {
  const before = chosenAnswer(turn);
  const recording = blankRecording();
  const created = stamp();
  const answer = { id: newId(), conversation: turn.conversation, turn: turn.id, created, chosen: created, recording };
  let body;
  try {
    body = request(turn);
  } catch (error) {
    return { ...recording, ending: "failed", error: error.message };
  }
  recording.language = body.response_format && "json";
  await write(answer, body, onNews);

  const brokenOff = ["stopped", "failed"].includes(recording.ending);
  if (before && isEmpty(recording) && brokenOff) answers.delete(answer.id);
  else if (before && isFinished(before.recording) && brokenOff) chooseAnswer(before);
  return recording;
}

/** Carries on the unfinished answer that `turn` shows. */
export async function continueTurn(turn, onNews) {
  const before = chosenAnswer(turn);
  const recording = resumed(before.recording);
  await write({ ...before, recording }, request(turn, answerOf(recording)), onNews);
  if (answerOf(recording) === answerOf(before.recording) && !isFinished(recording)) save(before);
  return recording;
}

conversations.watch(({ id, record }) => record || stopAnswering(id));
addEventListener("pagehide", () => {
  for (const { answer } of running.values()) save({ ...answer, writing: false });
});
