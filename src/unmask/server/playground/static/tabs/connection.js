// The connection to the server: its key, its models, and word of a restart.

import { call, hasKey, useKey, useModel } from "../lib/api.js";
import { $, h, patch, tell } from "../lib/dom.js";
import { keep, recall } from "../lib/fields.js";

const RETRY_MS = 3000;

const banner = $("#connection");
const key = $("#key");
const news = $("#news");
const picker = $("#model");

const PICKED_BESIDE = "model-default"; // the server's default when a model was picked

const shortName = (id) => id.split("/").at(-1);
const label = (id) => cards.filter((card) => shortName(card.id) === shortName(id)).length > 1 ? id : shortName(id);

let cards = [];
let model = null;
let onModel;
let retry;
let attempts = 0;

/** Takes the first of the server's models, unless it has the one that is `wanted`. */
function choose(wanted) {
  const card = cards.find(({ id }) => id === wanted) ?? cards[0];
  if (model && card.id !== wanted && card.id !== model.id) {
    $("p", news).textContent = `The server now runs ${shortName(card.id)}, in place of ${shortName(model.id)}.`;
    news.hidden = false;
  }
  const changed = JSON.stringify({ ...card, created: 0 }) !== JSON.stringify({ ...model, created: 0 });
  model = card;
  useModel(card.id, cards.length > 1);
  patch(picker, cards.map(({ id }) => h("option", { value: id }, label(id))));
  Object.assign(picker, { value: card.id, title: card.id, disabled: cards.length < 2, hidden: false });
  if (changed) onModel(card);
}

function showTrouble({ status, message }) {
  const needsKey = status === 401;
  const keyMessage = hasKey() ? "That API key is wrong." : "This server needs its API key.";
  const isNew = banner.hidden;
  banner.hidden = false;
  key.parentElement.hidden = !needsKey;
  key.setAttribute("aria-invalid", needsKey && hasKey());
  tell($("p", banner), needsKey ? keyMessage : message);
  if (!needsKey) retry = setTimeout(refresh, RETRY_MS);
  else if (isNew && !document.activeElement.matches("textarea, input, #source")) key.focus();
}

function endTrouble() {
  if (banner.hidden) return;
  banner.hidden = true;
  key.value = "";
  for (const notice of document.querySelectorAll("[data-request-notice]")) tell(notice);
}

async function refresh() {
  const attempt = ++attempts;
  clearTimeout(retry);
  const { data, error } = await call("models").catch((error) => ({ error }));
  if (attempt !== attempts) return;
  if (error) return showTrouble(error);
  endTrouble();
  // Whoever starts the server with another model wants to talk to that one.
  const isSameDefault = (cards[0]?.id ?? recall(PICKED_BESIDE) ?? data[0].id) === data[0].id;
  cards = data;
  choose(isSameDefault ? model?.id ?? recall(picker.id) : null);
}

/** `adapt` gets the model's card, now and whenever it changes. */
export function connect(adapt) {
  onModel = adapt;
  addEventListener("serverdoubt", refresh);
  addEventListener("focus", refresh);
  return refresh();
}

banner.onsubmit = async (event) => {
  event.preventDefault();
  if (key.value) useKey(key.value.trim());
  tell($("p", banner), "Connecting…");
  await refresh();
  key.select();
};
picker.oninput = () => {
  keep(picker.id, picker.value);
  keep(PICKED_BESIDE, cards[0].id);
  choose(picker.value);
};
$("button", news).onclick = () => news.hidden = true;
