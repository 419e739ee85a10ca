// The connection to the server: its key, its model, and word of a restart.

import { call, expectModel, hasKey, useKey } from "../lib/api.js";
import { $, tell } from "../lib/dom.js";

const RETRY_MS = 3000;

const banner = $("#connection");
const key = $("#key");
const news = $("#news");

const shortName = (id) => id.split("/").at(-1);

let model = null;
let onModel;
let retry;
let attempts = 0;

function showModel(card) {
  if (model && card.id !== model.id) {
    $("p", news).textContent = `The server now runs ${shortName(card.id)}, in place of ${shortName(model.id)}.`;
    news.hidden = false;
  }
  const changed = JSON.stringify({ ...card, created: 0 }) !== JSON.stringify({ ...model, created: 0 });
  model = card;
  expectModel(model.id);
  tell($("#model"), shortName(model.id));
  $("#model").title = model.id;
  if (changed) onModel(model);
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
  showModel(data[0]);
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
$("button", news).onclick = () => news.hidden = true;
