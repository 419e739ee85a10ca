// The Chat tab: the open conversation, and the field under it.

import { answers, newId, stamp, turns } from "../lib/database.js";
import { $, announce, focusIfHandy, onEscape, prefersStillness, submitOnEnter, tell } from "../lib/dom.js";
import { remember, type } from "../lib/fields.js";
import { answerOf, isEmpty } from "../lib/recording.js";
import { Turn } from "../view/turn.js";
import { answerTurn, chooseAnswer, continueTurn, isAnswering, stopAnswering } from "./answering.js";
import { addTurn, answersTo, chosenAnswer, current, removeTurn, restore, turnsOf } from "./conversations.js";
import { allowImages, images, setImages } from "./images.js";
import { adaptRequests } from "./settings.js";
import { offer, STARTERS } from "./starters.js";
import { Versions } from "./versions.js";

const HOW = {
  verified: "Several tokens are drafted at once, and one pass of the model checks them all. " +
    "The answer is exactly the model’s own.",
  diffusion: "The model starts from masks and fills in many places with each pass, the surest first.",
  plain: "This server writes one token with each pass.",
};

const panel = $("#chat");
const form = $("#composer");
const notice = $("#chat-notice");
const scroller = $("#scroller");
const list = $("#turns");
const message = remember($("#message"));
$("#live-view").checked = !prefersStillness();
const liveView = remember($("#live-view"));
const versions = new Versions(panel, (prompt, rewrite, putBack) => send({ prompt, images: [], rewrite }, putBack));

let views = new Map(); // by turn
let following = true; // whether the end of the conversation is to stay in view

export function adapt(model) {
  $("#how").textContent = HOW[model.decoding];
  adaptRequests(model);
  allowImages(model.input_modalities.includes("image"));
}

function viewOf(turn) {
  return new Turn(turn, {
    retry: () => ask(turn, answerTurn),
    carryOn: () => ask(turn, continueTurn),
    choose: chooseAnswer,
    run: () => versions.show(turn.id, { focus: true }),
    showsDrafts: () => liveView.checked,
  });
}

function draw() {
  const shown = turnsOf(current);
  views = new Map(shown.map((turn) => [turn.id, views.get(turn.id) ?? viewOf(turn)]));
  const elements = [...views.values()].map((view) => view.element);
  for (const child of [...list.children]) if (!elements.includes(child)) child.remove();
  elements.forEach((element, index) => {
    if (list.children[index] !== element) list.insertBefore(element, list.children[index] ?? null);
  });
  for (const turn of shown) views.get(turn.id).show(answersTo(turn), chosenAnswer(turn));

  const running = isAnswering(current);
  if (!running && document.activeElement === $("#stop")) message.focus();
  form.classList.toggle("running", running);
  panel.classList.toggle("answering", running);
  versions.update(shown.map((turn) => ({ turn, page: views.get(turn.id).page })), running);
}

/** Has `write` answer `turn`. If it fails with nothing written, says why and calls `undo`. */
async function ask(turn, write, undo = () => {}) {
  if (isAnswering(turn.conversation)) return;
  tell(notice);
  following = true;
  if (list.contains(document.activeElement)) focusIfHandy(message); // that button is about to go
  const recording = await write(turn, () => views.get(turn.id)?.refresh());
  if (turn.conversation !== current) return; // what went wrong stays under the turn, for the user's return

  const isOnShow = chosenAnswer(turn)?.recording === recording;
  if (recording.error && (isEmpty(recording) || !isOnShow)) {
    tell(notice, recording.error);
    return undo();
  }
  if (!isOnShow) return;
  announce(answerOf(recording));
  versions.show(turn.id);
}

/** `putBack` returns the prompt to its field if the server takes none of it. */
function send(asked, putBack) {
  const turn = { id: newId(), conversation: current, created: stamp(), ...asked };
  addTurn(turn);
  ask(turn, answerTurn, () => {
    removeTurn(turn);
    putBack?.();
  });
}

function sendMessage(prompt) {
  const attached = images;
  setImages([]);
  send({ prompt, images: attached }, () => {
    type(message, [prompt, message.value].filter(Boolean).join("\n\n"));
    setImages([...attached, ...images]);
  });
}

form.onsubmit = (event) => {
  event.preventDefault();
  const prompt = message.value;
  if (isAnswering(current) || !(prompt.trim() || images.length)) return;
  type(message, "");
  message.focus();
  sendMessage(prompt);
};
submitOnEnter(message);
$("#stop").onclick = () => stopAnswering(current);
onEscape(panel, () => stopAnswering(current));
offer($(".starters", panel), STARTERS.chat, ({ text }) => {
  sendMessage(text);
  focusIfHandy(message);
});

let lastTop = 0;
scroller.onscroll = () => {
  const atTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atTheEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
const follower = new ResizeObserver(() => following && views.size && scroller.scrollTo(0, scroller.scrollHeight));
follower.observe(list);
follower.observe(scroller);

for (const table of [turns, answers]) {
  table.watch(({ record }) => {
    if (!record || record.conversation === current) draw();
  });
}
restore(() => {
  tell(notice);
  versions.close();
  following = true;
  draw();
});
