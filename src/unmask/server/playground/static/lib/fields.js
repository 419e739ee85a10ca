// What survives a reload. It stays in this browser.

const VERSION = 1;
const nameOf = (field) => `unmask.${VERSION}.${field.id}`;

/** Restores a form field from the last visit, and saves it on each input. */
export function remember(field) {
  const property = field.type === "checkbox" ? "checked" : "value";
  try {
    field[property] = JSON.parse(localStorage.getItem(nameOf(field))) ?? field[property];
  } catch { /* damaged or forbidden: the default will do */ }
  field.addEventListener("input", () => {
    try {
      localStorage.setItem(nameOf(field), JSON.stringify(field[property]));
    } catch { /* full or forbidden: the field still holds it */ }
  });
  return field;
}

/** Changes a field as typing would, so that whatever listens to it hears. */
export function type(field, value) {
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

// Frames and images outgrow localStorage. With a record for each conversation, two windows can both save.
let database;

async function transact(mode, act) {
  database ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("unmask", VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore("conversations", { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  const transaction = (await database).transaction("conversations", mode);
  const request = act(transaction.objectStore("conversations"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const loadConversations = () => transact("readonly", (store) => store.getAll());
export const saveConversation = (conversation) => transact("readwrite", (store) => store.put(conversation));
export const deleteConversation = (id) => transact("readwrite", (store) => store.delete(id));
