// Which conversation is open, and the list of the others.

import { answers, byCreation, conversations, loaded, newId, turns } from "../lib/database.js";
import { $, h, patch } from "../lib/dom.js";

const LAST_OPEN = "unmask.conversation";

const panel = $("#chat");
const drawerButton = $("#open-history");
let onOpen;

/** The id of the open conversation, which is stored once it has a turn. */
export let current = sessionStorage.getItem(LAST_OPEN) ?? newId();

export const turnsOf = (id) => turns.all().filter((turn) => turn.conversation === id).sort(byCreation);
export const answersTo = (turn) => answers.all().filter((answer) => answer.turn === turn.id).sort(byCreation);
export const chosenAnswer = (turn) => answersTo(turn).sort((a, b) => a.chosen - b.chosen).at(-1);

export function addTurn(turn) {
  if (!conversations.get(turn.conversation)) conversations.put({ id: turn.conversation });
  turns.put(turn);
}

export function removeTurn(turn) {
  for (const { id } of answersTo(turn)) answers.delete(id);
  turns.delete(turn.id);
}

function showDrawer(shown) {
  panel.classList.toggle("history-open", shown);
  drawerButton.setAttribute("aria-expanded", shown);
}

function open(id) {
  showDrawer(false);
  if (id === current) return;
  current = id;
  sessionStorage.setItem(LAST_OPEN, id);
  drawList();
  onOpen();
}

function remove(id) {
  conversations.delete(id);
  turnsOf(id).forEach(removeTurn);
  $("#new-chat").focus();
}

function item([{ conversation: id, prompt }]) {
  const title = prompt.trim().slice(0, 80) || "An image";
  const choose = { type: "button", "aria-current": id === current, onclick: () => open(id) };
  const onclick = () => confirm(`Delete “${title}”?`) && remove(id);
  return h(
    "li",
    {},
    h("button", choose, title),
    h("button", { type: "button", class: "delete", "aria-label": `Delete ${title}`, onclick }, "×"),
  );
}

function drawList() {
  const kept = turns.all().filter((turn) => conversations.get(turn.conversation)).sort(byCreation);
  const groups = [...Map.groupBy(kept, (turn) => turn.conversation).values()];
  groups.sort((a, b) => byCreation(b.at(-1), a.at(-1)));
  patch($("#history ul"), groups.map(item));
}

/** `opened` is called once the stored conversations are loaded, and whenever another one is opened. */
export async function restore(opened) {
  onOpen = opened;
  sessionStorage.setItem(LAST_OPEN, current);
  await loaded;
  drawList();
  opened();
}

turns.watch(drawList);
conversations.watch(({ id, record }) => {
  if (!record && id === current) open(newId());
  drawList();
});

$("#new-chat").onclick = () => {
  open(newId());
  $("#message").focus();
};
drawerButton.onclick = () => {
  showDrawer(!panel.classList.contains("history-open"));
  $("#new-chat").focus();
};
$("#history-backdrop").onclick = () => showDrawer(false);
// Before any other listener, since an Esc that closes the list must not stop an answer too.
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || panel.hidden || !panel.classList.contains("history-open")) return;
  event.stopPropagation();
  showDrawer(false);
  drawerButton.focus();
}, { capture: true });
