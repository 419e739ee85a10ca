import { $, announce, fromTemplate, h, offer, patch, prefersStillness, submitOnEnter, tell } from "../lib/dom.js";
import { answerOf, blankRecording, record } from "../lib/recording.js";
import { remember, type } from "../lib/fields.js";
import { Answer } from "../view/answer.js";
import { current, restore, save } from "./conversations.js";
import { allowImages, images, setImages } from "./images.js";
import { requestFor } from "./settings.js";
import { STARTERS } from "./starters.js";

const HOW = {
  verified: "Several tokens are drafted at once, and one pass of the model checks them all. " +
    "The answer is exactly the model’s own.",
  diffusion: "The model starts from masks and fills in many places with each pass, the surest first.",
  plain: "This server writes one token with each pass.",
};

const form = $("#composer"), notice = $("#chat-notice"), scroller = $("#scroller"), turns = $("#turns");
const message = remember($("#message"));
$("#live-view").checked = !prefersStillness();
const liveView = remember($("#live-view"));

let running = null; // the AbortController of the answer being written
let following = true; // whether the end of the conversation is to stay in view

export function adapt(model) {
  $("#how").textContent = HOW[model.decoding];
  allowImages(model.input_modalities.includes("image"));
}

function drawTurn(turn) {
  const element = fromTemplate("turn");
  const answer = new Answer(() => retry(turn, answer), () => liveView.checked);
  const pictures = turn.images.map((src) => h("img", { src, alt: "An image you sent" }));
  patch($(".question", element), [...pictures, h("p", {}, turn.prompt)]);
  element.append(answer.element);
  turns.append(element);
  answer.show(turn.recording);
  return answer;
}

/** Answers the last turn of the open conversation. If nothing of an answer comes, says why and calls `undo`. */
async function ask(answer, undo) {
  const conversation = current, turn = conversation.turns.at(-1), recording = turn.recording = blankRecording();
  tell(notice);
  form.classList.add("running");
  running = new AbortController();
  following = true;
  try {
    const body = requestFor(conversation.turns);
    recording.language = body.response_format && "json";
    answer.show(recording, { live: true });
    save(conversation);
    await record(recording, "chat/completions", body, running.signal, answer.refresh);
    if (recording.error && !recording.frames.length) throw new Error(recording.error);
    await save(conversation);
    answer.show(recording);
    announce(answerOf(recording));
  } catch (error) {
    undo();
    save(conversation);
    tell(notice, error.message);
  }
  if (document.activeElement === $("#stop")) message.focus();
  form.classList.remove("running");
  running = null;
}

function send(prompt) {
  const conversation = current, turn = { prompt, images, recording: blankRecording() };
  conversation.turns.push(turn);
  setImages([]);
  const answer = drawTurn(turn);
  ask(answer, () => {
    conversation.turns.pop();
    answer.element.parentElement.remove();
    type(message, [prompt, message.value].filter(Boolean).join("\n\n"));
    setImages([...turn.images, ...images]);
  });
}

function retry(turn, answer) {
  if (running) return;
  const before = turn.recording;
  message.focus();
  ask(answer, () => answer.show(turn.recording = before));
}

form.onsubmit = (event) => {
  event.preventDefault();
  const prompt = message.value;
  if (running || !(prompt.trim() || images.length)) return;
  type(message, "");
  message.focus();
  send(prompt);
};
submitOnEnter(message);
$("#stop").onclick = () => running?.abort();
$("#chat").addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
offer($("#chat .starters"), STARTERS.chat, ({ text }) => {
  if (running) return;
  send(text);
  if (matchMedia("(pointer: fine)").matches) message.focus();
});

let lastTop = 0;
scroller.onscroll = () => {
  const atTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atTheEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
new ResizeObserver(() => following && current.turns.length && scroller.scrollTo(0, scroller.scrollHeight)).observe(
  turns,
);

await restore(() => {
  running?.abort();
  turns.replaceChildren();
  current.turns.forEach(drawTurn);
  following = true;
});
