// The version of the database, and the way up to it from each earlier one.

import { forget, recall } from "./fields.js";

export const VERSION = 2;

/** All in one transaction: if it fails, what was stored stays as it was. */
export function upgrade(transaction, from) {
  const create = (name) => transaction.db.createObjectStore(name, { keyPath: "id" });
  if (from < 1) create("conversations");
  if (from < 2) {
    ["turns", "answers", "files"].forEach(create);
    splitConversations(transaction);
    moveFile(transaction);
  }
}

/** Version 1 kept a conversation whole, as `{id, updated, turns: [{prompt, images, recording}]}`. */
function splitConversations(transaction) {
  const put = (name, record) => transaction.objectStore(name).put(record);
  transaction.objectStore("conversations").getAll().onsuccess = ({ target }) => {
    for (const { id: conversation, updated, turns } of target.result) {
      put("conversations", { id: conversation });
      turns.forEach(({ prompt, images, recording }, index) => {
        const id = `${conversation}-${index}`;
        const created = updated - (turns.length - 1 - index);
        put("turns", { id, conversation, created, prompt, images });
        put("answers", { id, conversation, turn: id, created, chosen: created, writing: false, recording });
      });
    }
  };
}

/** Version 1 kept the Code tab's one file among the fields. */
function moveFile(transaction) {
  const text = recall("source");
  if (!text) return;
  const language = recall("language") ?? "python";
  transaction.objectStore("files").put({ id: "first", created: 0, updated: 0, language, text });
  transaction.addEventListener("complete", () => ["source", "language"].forEach(forget));
}
