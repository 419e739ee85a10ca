// The saved conversations, and their list. One is `{id, updated, turns: [{prompt, images, recording}]}`.

import { $, h, patch, tell } from "../lib/dom.js";
import { deleteConversation, loadConversations, saveConversation } from "../lib/fields.js";

const LAST_OPEN = "unmask.conversation";
const panel = $("#chat"), drawerButton = $("#open-history");
const blank = () => ({ id: `${Date.now()}-${Math.random()}`, updated: 0, turns: [] });

let saved = [], onOpen;
export let current = blank();

function complain(error) {
  tell($("#chat-notice"), `This browser is not keeping conversations (${error?.message}); they will go with a reload.`);
}

function showDrawer(shown) {
  panel.classList.toggle("history-open", shown);
  drawerButton.setAttribute("aria-expanded", shown);
}

function open(conversation) {
  current = conversation;
  sessionStorage.setItem(LAST_OPEN, current.id);
  showDrawer(false);
  drawList();
  onOpen();
}

function remove(conversation) {
  conversation.turns = []; // so that an answer still in flight does not save it again
  save(conversation);
  if (conversation === current) open(blank());
  $("#new-chat").focus();
}

function drawList() {
  const item = (conversation) => {
    const title = conversation.turns[0].prompt.trim().slice(0, 80) || "An image";
    const choose = { type: "button", "aria-current": conversation === current, onclick: () => open(conversation) };
    const onclick = () => confirm(`Delete “${title}”?`) && remove(conversation);
    return h(
      "li",
      {},
      h("button", choose, title),
      h("button", { type: "button", class: "delete", "aria-label": `Delete ${title}`, onclick }, "×"),
    );
  };
  patch($("#history ul"), saved.map(item));
}

/** A conversation with no turns is forgotten. */
export function save(conversation) {
  const kept = conversation.turns.length > 0;
  conversation.updated = Date.now();
  saved = [...(kept ? [conversation] : []), ...saved.filter((other) => other !== conversation)];
  drawList();
  return (kept ? saveConversation(conversation) : deleteConversation(conversation.id)).catch(complain);
}

/** Loads the list, and reopens what this window had open. `opened` is called whenever `current` has changed. */
export async function restore(opened) {
  onOpen = opened;
  saved = (await loadConversations().catch(complain) ?? []).sort((a, b) => b.updated - a.updated);
  open(saved.find(({ id }) => id === sessionStorage.getItem(LAST_OPEN)) ?? current);
}

$("#new-chat").onclick = () => {
  open(blank());
  $("#message").focus();
};
drawerButton.onclick = () => {
  showDrawer(!panel.classList.contains("history-open"));
  $("#new-chat").focus();
};
$("#history").addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  showDrawer(false);
  drawerButton.focus();
});
$("#history-backdrop").onclick = () => showDrawer(false);
