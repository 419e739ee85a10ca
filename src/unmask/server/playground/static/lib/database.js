// Conversations and files: held in memory, stored in IndexedDB, and passed on to this browser's other tabs.
// Each turn and each answer is a record of its own, so two tabs in one conversation never write over each other.

import { upgrade, VERSION } from "./upgrade.js";

const channel = new BroadcastChannel(`unmask.${VERSION}`);
const BLOCKED = "An older playground is open in another tab. Close it to see and save your work here.";

let latest = 0;

/** The time, but never the same one twice, so that it puts records in order. */
export function stamp() {
  latest = Math.max(Date.now(), latest + 1);
  return latest;
}

export const newId = () => `${Date.now()}-${Math.random()}`;
export const byCreation = (a, b) => a.created - b.created;

const report = (trouble) => dispatchEvent(new CustomEvent("storagetrouble", { detail: trouble }));
const complain = (error) => report(`This browser is not saving your work (${error?.message}); a reload will lose it.`);

const opened = new Promise((resolve, reject) => {
  const request = indexedDB.open("unmask", VERSION);
  request.onupgradeneeded = (event) => upgrade(request.transaction, event.oldVersion);
  request.onblocked = () => report(BLOCKED);
  request.onerror = () => reject(request.error);
  request.onsuccess = () => {
    request.result.onversionchange = () => request.result.close(); // or a newer page could not upgrade
    report("");
    resolve(request.result);
  };
});

async function transact(names, mode, act) {
  const transaction = (await opened).transaction(names, mode);
  const result = act(transaction);
  transaction.commit(); // at once, since the page may be closing
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  return result;
}

class Table {
  #records = new Map();
  #listeners = [];

  constructor(name) {
    this.name = name;
  }

  get(id) {
    return this.#records.get(id);
  }

  all() {
    return [...this.#records.values()];
  }

  put(record) {
    this.#change(record.id, record);
  }

  delete(id) {
    this.#change(id, undefined);
  }

  /** `listener` gets `{id, record, elsewhere}` after each change. A deleted one has no record. */
  watch(listener) {
    this.#listeners.push(listener);
  }

  /** Changes the copy in memory alone. */
  take(id, record, elsewhere) {
    if (record) this.#records.set(id, record);
    else this.#records.delete(id);
    for (const listener of this.#listeners) listener({ id, record, elsewhere });
  }

  /** Adds what was stored, under whatever has been written since. */
  fill(stored) {
    this.#records = new Map([...stored.map((record) => [record.id, record]), ...this.#records]);
  }

  #change(id, record) {
    const write = (store) => record ? store.put(record) : store.delete(id);
    transact(this.name, "readwrite", (transaction) => write(transaction.objectStore(this.name))).catch(complain);
    channel.postMessage({ table: this.name, id, record });
    this.take(id, record, false);
  }
}

/** `{id}`. Its turns and answers count only while it exists. */
export const conversations = new Table("conversations");
/** `{id, conversation, created, prompt, images}`, and `rewrite: {kind, task, page}` if it asks to alter a page. */
export const turns = new Table("turns");
/** `{id, conversation, turn, created, chosen, writing, recording}`. A turn shows the one that was chosen last. */
export const answers = new Table("answers");
/** `{id, created, updated, language, text}` */
export const files = new Table("files");

const tables = { conversations, turns, answers, files };

async function load() {
  const names = Object.keys(tables);
  const read = (transaction) => names.map((name) => transaction.objectStore(name).getAll());
  for (const { source, result } of await transact(names, "readonly", read)) {
    // A tab that is still writing an answer says so again within a second.
    if (source.name === "answers") result.forEach((answer) => answer.writing = false);
    tables[source.name].fill(result);
  }
  // One tab may have been writing to a conversation just as another deleted it.
  for (const table of [turns, answers]) {
    const strays = table.all().filter((record) => !conversations.get(record.conversation));
    for (const { id } of strays) table.delete(id);
  }
}

export const loaded = load().catch(complain);

channel.onmessage = async ({ data: { table, id, record } }) => {
  await loaded;
  tables[table].take(id, record, true);
};
